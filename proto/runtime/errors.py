"""The error that ends a launch with one line instead of a traceback."""


class StartupError(Exception):
    """Something that the user can mend. The message is one line: the cause, then the remedy."""
