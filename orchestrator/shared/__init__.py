"""What both the control plane and the engine's environment need. It is copied there beside the worker package."""
