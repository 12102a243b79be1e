"""What a model makes of the decoder's hidden rows."""
