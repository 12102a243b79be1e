"""The HTTP server: connections, routing, bodies and server-sent events. It knows no API."""
