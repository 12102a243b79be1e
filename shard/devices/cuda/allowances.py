"""What a GPU process holds beside the buffers that it allocates."""

MIB = 2**20
# Allowances, with room to spare on an H100; NCCL's is unmeasured.
# `make gpu-check` compares the plan with what a GPU really holds.
CONTEXT_BYTES = 768 * MIB  # the driver's own, and the kernels' code and stacks
ALLOCATOR_BYTES = 512 * MIB  # torch rounds each buffer up; an upload and the self-test borrow some for a moment
GRAPH_BYTES = 16 * MIB  # a graph's nodes; its steps allocate nothing
NCCL_BYTES = 1024 * MIB
