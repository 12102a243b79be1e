PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
PYTEST := $(BIN)/pytest
PACKAGES := proto kernels shard router launcher
NATIVE := $(shell find kernels/cpu/native -type f)
CPP := $(filter %.h %.cpp,$(NATIVE)) $(wildcard tests/kernels/cpu/*.cpp tests/kernels/cpu/*.h benchmarks/*.cpp)

TRITONS := 3.6.0 3.8.0 3.9.0

# A CUDA build of torch that is installed already stays, with its Triton: it may be the one that the driver can run.
# Otherwise a GPU gets exactly the published build, so that a "+cpu" one lying about is not taken.
ifneq ($(wildcard .venv/lib/*/site-packages/torch/lib/libtorch_cuda.so),)
PINS = $(shell grep -vE '^(torch|triton)=' .ci/constraints.txt >.venv/constraints.txt && echo .venv/constraints.txt)
RUNTIME := --editable ".[cuda]"
else ifeq ($(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes),yes)
RUNTIME := $(subst ==,===,$(shell grep ^torch= .ci/constraints.txt)) --editable ".[cuda]"
endif
PINS ?= .ci/constraints.txt
RUNTIME ?= --editable .
PIP = $(BIN)/pip install --quiet --constraint $(PINS)

.PHONY: install dev run test test-stress test-triton test-tritons test-dist test-oldest test-arm test-modelled test-real test-gpu test-agents test-fleet test-image sanitize soak gpu-check gpu-bundle bench lint format dist

install: .venv/installed
dev: .venv/installed-dev

.venv/installed: pyproject.toml setup.py .ci/constraints.txt $(wildcard proto/*.proto) proto/sampling.py $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) $(RUNTIME)
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

# TGI's old client pins a huggingface-hub from before ours, and works without it.
.venv/installed-dev: pyproject.toml .ci/constraints.txt | .venv/installed
	$(PIP) $$($(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['dev'])")
	$(PIP) --no-deps text-generation
	touch $@

run: install
	MODEL_ID="$${MODEL_ID:-$(MODEL)}" exec $(BIN)/text-generation-launcher $(ARGS)

test: install dev
	$(PYTEST) -n 2 --dist loadfile $(ARGS)

test-stress: install dev
	$(PYTEST) -n 2 --dist loadfile -m "stress and not soak" $(ARGS)

test-triton test-dist test-arm test-modelled test-real test-gpu test-image: test-%: install dev
	$(PYTEST) -m $* $(ARGS)

# Every dependency at its lower bound, in an environment of its own. The tests start their servers from it.
OLDEST := import re, tomllib; needs = tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']; \
	print(*(re.sub('>=([^,]*).*', r'==\1', need) for need in needs))
OLDEST_TESTS ?= tests/test_public_surface.py tests/golden tests/launcher/hub tests/launcher/clients tests/router/http \
	tests/router/api tests/router/observability tests/router/text/grammar/test_served_grammars.py
test-oldest: install dev
	test -x build/oldest/bin/pip || $(PYTHON) -m venv build/oldest
	build/oldest/bin/pip install --quiet . $$($(BIN)/python -c "$(OLDEST)")
	LOCKSTEP_TEST_BIN=$(CURDIR)/build/oldest/bin $(PYTEST) -m "not (soak or real)" $(OLDEST_TESTS) $(ARGS)

# The compiler's tests, with the Tritons that other releases of torch bring.
test-tritons: $(TRITONS:%=test-triton-%)
test-triton-%: install dev
	test -d build/triton-$* || $(BIN)/pip install --quiet --no-deps --target build/triton-$* triton==$*
	PYTHONPATH=build/triton-$* $(PYTEST) -m triton tests/kernels/cuda/test_targets.py $(ARGS)

# The makers' own builds of two coding agents, without their SDKs' dependencies. They get a namespace with only loopback.
AGENTS := openai-codex-cli-bin==0.173.0 claude-agent-sdk==0.2.205
test-agents: install dev
	test -d build/agents || $(BIN)/pip install --quiet --no-deps --target build/agents $(AGENTS)
	unshare --map-root-user --net sh -c 'ip link set lo up && $(PYTEST) -m agents -s tests/agents $(ARGS)'

# Two routers in an environment of their own. Without a Prometheus on the PATH, Debian's package is unpacked, not installed.
ROUTERS := vllm-router==0.1.17 smg==1.13.0
test-fleet: install dev $(if $(shell command -v prometheus),,build/prometheus/usr/bin/prometheus)
	test -x build/routers/bin/pip || $(PYTHON) -m venv build/routers
	build/routers/bin/pip install --quiet $(ROUTERS)
	PATH="$(CURDIR)/build/routers/bin:$$PATH:$(CURDIR)/build/prometheus/usr/bin" $(PYTEST) -m fleet -s tests/fleet $(ARGS)

build/prometheus/usr/bin/prometheus:
	mkdir -p build/prometheus
	cd build/prometheus && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb . \
		|| { echo "Run apt-get update, or put prometheus on the PATH: conda-forge and Homebrew have it."; exit 1; }

sanitize: install dev
	$(PYTEST) -m sanitize $(ARGS)

soak: install dev
	$(PYTEST) -m soak -s --timeout 0 $(ARGS)

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

gpu-bundle: install
	$(BIN)/python -m benchmarks.gpu_check.offline --pack $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.serving $(ARGS)

# The checkers need the packages under their installed names.
build/mypy/lockstep:
	mkdir -p $@
	for package in $(PACKAGES); do ln -s ../../../$$package $@/$$package; done

lint: install dev | build/mypy/lockstep
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --style=file:kernels/cpu/native/.clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy -p lockstep -p benchmarks
	PYTHONPATH=build/mypy $(BIN)/lint-imports --no-cache

format: dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format --style=file:kernels/cpu/native/.clang-format -i $(CPP)

dist: dev
	$(BIN)/python -m build
