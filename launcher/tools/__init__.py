"""The public Python names of `lockstep bench`."""
