"""What crosses a process boundary: protocols, settings, and the Python client."""
