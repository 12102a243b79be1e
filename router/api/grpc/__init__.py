"""The gRPC APIs for clients."""
