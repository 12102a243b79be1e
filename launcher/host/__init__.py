"""What a launch takes of its machine: devices, cores, ports and a run directory."""
