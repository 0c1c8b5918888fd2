"""Runs in the training environment, as `trimtab_training`, and imports nothing else of trimtab."""
