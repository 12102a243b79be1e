"""The devices that a rank runs on, and the transports between ranks."""
