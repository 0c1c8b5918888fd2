"""Dynamo's metrics to an observation."""
