"""Lets a running worker move between prefill and decode."""
