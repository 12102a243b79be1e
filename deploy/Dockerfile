# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  --build-arg COMMIT=$(git rev-parse HEAD) -t lockstep:cpu  .
#   docker build -f deploy/Dockerfile --target cuda --build-arg COMMIT=$(git rev-parse HEAD) -t lockstep:cuda .
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /source
# The build has no .git, so --version and /info name the commit that is passed here.
ARG COMMIT
RUN echo "$COMMIT" > /source/proto/commit.txt
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source && cp /source/.ci/constraints.txt /dist

FROM ${BASE} AS runtime
# Group 0 may write /data, for platforms that pick the user id themselves.
RUN useradd --uid 1000 --gid 0 --home-dir /tmp --no-create-home lockstep && install -d -o 1000 -g 0 -m 0775 /data
# TGI's conventions, with every interface, since a published port does not reach the container's loopback.
# USER is for libraries that look up a user id which /etc/passwd may lack.
ENV HF_HOME=/data HOSTNAME=0.0.0.0 PORT=80 HOME=/tmp USER=lockstep
EXPOSE 80
ENTRYPOINT ["text-generation-launcher"]

FROM runtime AS cuda
# Triton compiles a small C launcher at run time. The CUDA libraries come with torch, and the driver from the host.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /dist/constraints.txt "$(echo /dist/*.whl)[cuda]"
# GKE mounts the driver's programs and libraries here, and sets no path for them.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/data/triton DOCKER_LABEL=cuda
USER 1000

FROM runtime AS cpu
# PyPI's torch brings several GB of CUDA libraries. This index, or a mirror of it, has the build without them.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --no-deps --constraint /dist/constraints.txt --index-url "$TORCH_INDEX" torch \
    && pip install --no-cache-dir --constraint /dist/constraints.txt /dist/*.whl
ENV DOCKER_LABEL=cpu
USER 1000
