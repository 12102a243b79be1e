"""The GPU backend: Triton kernels, and `ops/`, which launches them. `sizes.py` needs neither Triton nor a card."""
