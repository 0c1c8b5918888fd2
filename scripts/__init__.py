"""Maintenance scripts. Run each from the checkout: `uv run python -m scripts.NAME`."""
