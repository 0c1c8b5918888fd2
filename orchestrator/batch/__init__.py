"""Resumable batch jobs, in OpenAI's batch format."""
