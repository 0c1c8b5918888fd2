"""The places where pools run."""
