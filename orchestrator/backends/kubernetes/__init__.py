"""Pools as Deployments."""
