"""Images and projected embeddings, inside a vLLM worker."""
