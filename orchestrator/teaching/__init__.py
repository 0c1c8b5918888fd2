"""The control plane's half of training: examples, scores and Semantic IDs. It needs no torch."""
