"""What fits on a GPU: a model's shape, its memory and timings, and the rules that a spec must pass."""
