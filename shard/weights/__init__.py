"""Reading a checkpoint's tensors into a device's memory, in the format asked for."""
