"""Requests to send, and the driver that sends them."""
