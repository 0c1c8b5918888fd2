"""Observation to decision, with a reason. No I/O and no clock."""
