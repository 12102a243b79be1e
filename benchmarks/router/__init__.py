"""What the router costs when the shards cost nothing."""
