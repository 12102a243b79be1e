"""How the launchers of several nodes work together."""
