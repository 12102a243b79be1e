"""Drives the replicas: one scheduler and one set of shards each."""
