"""What turns a step's tokens into the decoder's embeddings."""
