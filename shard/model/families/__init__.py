"""Typed functions from a config to a `ModelSpec`. Each reads only the keys that its transformers class reads."""
