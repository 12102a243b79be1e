"""`lockstep bench`, whose `load` and `workloads` are public Python names."""
