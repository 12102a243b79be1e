"""What trainers call: token ids in and out, and new weights."""
