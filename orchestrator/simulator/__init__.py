"""Replays a trace against Dynamo's simulator, in virtual time."""
