"""Vision towers: the pixels of a unit in, and rows for the decoder out."""
