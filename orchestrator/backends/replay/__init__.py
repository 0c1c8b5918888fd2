"""Pools in Dynamo's simulator, in virtual time."""
