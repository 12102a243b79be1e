"""The request bodies, in every form that OpenAI's, vLLM's and TGI's clients send. Null means unset."""
