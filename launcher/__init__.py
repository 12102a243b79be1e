"""The commands, and the supervision of a launch's processes."""
