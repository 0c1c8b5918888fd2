"""Spec to what must run: arguments, environment and ports. No I/O."""
