"""Seeded checks that any backend must pass. The tests, the GPU's self-test and `make gpu-check` all run these."""
