"""The APIs. Each translates its own requests and replies, and does nothing else."""
