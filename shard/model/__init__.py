"""What a model is: its config, its tensors, their split over ranks, and the decoder."""
