"""Finding a model in a folder or the cache, and fetching it from the hub."""
