"""The scripts behind every published figure. Run each from the checkout: `uv run python -m benchmarks.NAME`."""
