"""`lockstep run` and `lockstep verify`: a file of requests to a file of results, and back to a server."""
