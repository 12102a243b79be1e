"""The op interface over the C++ kernels."""
