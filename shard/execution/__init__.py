"""Running steps: their buffers, the KV pool and captured graphs."""
