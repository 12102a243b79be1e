"""The op interface over the Triton kernels."""
