"""Observation to decision, with a reason: estimate, forecast, size, stabilize. No I/O and no clock."""
