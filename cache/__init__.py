"""LMCache's RAM and disk tiers."""
