"""The front door: keys, Envoy's configuration, waking, and whether clients are served."""
