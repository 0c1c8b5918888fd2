"""Searches the simulator for pool sizes."""
