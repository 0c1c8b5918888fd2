"""A real Kubernetes control plane in a network namespace of its own, with stand-ins for the node. Needs root."""
