"""What a model's own files say about its layers, its weights and their precision."""
