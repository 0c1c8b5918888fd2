"""A model's files, from the hub, an S3 store or a registry. It is copied into the engine's environment too."""
