"""The deployment spec: its typed model, loading, and the rules that span sections."""
