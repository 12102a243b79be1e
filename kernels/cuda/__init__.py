"""The GPU backend: Triton kernels, and `ops.py`, which launches them. `sizes.py` needs neither Triton nor a card."""
