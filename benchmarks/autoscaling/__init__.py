"""The autoscaler against its baselines, on a folder of NAME.yaml and NAME.jsonl pairs."""
