"""Chat for any API: a conversation in, events out."""
