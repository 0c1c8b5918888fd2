"""What a worker needs before it starts on GPUs: a compiler, kept compile caches, and proof that all of it works."""
