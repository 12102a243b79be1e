"""How programs and kernels wait for each other.

From sm_90 on, a kernel may start while those before it still run (programmatic dependent launch). That hides the gaps
between a step's kernels, and lets a matmul fetch its weights while a norm or attention runs. So every kernel waits
for its predecessor before it touches anything but weights and the batch's layout, which no kernel writes. One of its
programs at least waits in any case: its successor waits for it alone, and relies on it to have waited for the rest.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

PREFETCH = tl.constexpr("""{
    .reg .pred has_row; .reg .b32 thread;
    mov.u32 thread, %tid.x; setp.lt.u32 has_row, thread, $3; @has_row cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def release_successor():
    if cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def wait_for_predecessor():
    if cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def wait_for_inputs():
    """The first line of a kernel that leaves the memory idle."""
    release_successor()
    wait_for_predecessor()


@triton.jit
def prefetch_rows(rows, num_bytes):
    """Ask for each row's first bytes to be brought into L2. There are no more rows than threads."""
    if cuda_capability_geq(9, 0):
        arguments = rows, num_bytes, tl.full((), rows.shape[0], tl.int32)
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def is_last_of(count, ticket):
    """Whether `count - 1` other programs came here before. If so, this one sees all that they stored."""
    tl.debug_barrier()  # one thread takes the ticket, on behalf of every thread's stores
    last = tl.atomic_add(ticket, 1, sem="acq_rel", scope="gpu") == count - 1
    tl.store(ticket, 0, mask=last)
    return last
