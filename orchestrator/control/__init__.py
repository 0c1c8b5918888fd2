"""The loop that observes, decides and resizes."""
