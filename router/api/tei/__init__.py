"""The API of Hugging Face's text-embeddings-inference, and what InferenceClient sends to such a server."""
