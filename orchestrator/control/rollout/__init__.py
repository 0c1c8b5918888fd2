"""`trimtab rollout`: traffic moves to a variant in steps."""
