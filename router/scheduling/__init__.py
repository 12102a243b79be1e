"""Pure scheduling: no I/O, clock or tensors."""
