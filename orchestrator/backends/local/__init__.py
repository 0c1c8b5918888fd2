"""Pools as processes on this machine."""
