"""How requests find a worker."""
