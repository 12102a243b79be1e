"""The process that clients talk to: it owns text, scheduling and KV block accounting."""
