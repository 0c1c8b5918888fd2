"""The names by which the control plane, clients and workers understand each other."""

import os

WORKER_PACKAGE = "trimtab_worker"  # what `orchestrator.worker` is called in the engine's environment
COMPILE_CACHE = "TRIMTAB_COMPILE_CACHE"  # the variable that names a GPU worker's folder for all that it compiles
EMBEDDING_URL_PREFIX = "data:application/x-embedding;base64,"
ABANDON_ROUTE = "control/abandon"  # below /engine, on a worker's system port
KEY_LENGTH = 36  # of the gateway's id for a request, to which Dynamo adds a number for each of several prompts
DEPLOYMENT_TOKEN = "TRIMTAB_WORKER_TOKEN"  # the controller's, where no NetworkPolicy guards the workers' ports
# Variables, since a command line is no place for a password: the shared tier's servers as a JSON list, and theirs.
SHARED_CACHE_URLS, SHARED_CACHE_PASSWORD = "TRIMTAB_SHARED_CACHE_URLS", "TRIMTAB_SHARED_CACHE_PASSWORD"
SHARED_CACHE_CHUNKS, SHARED_CACHE_FAULT = "trimtab_shared_cache_chunks_total", "trimtab_shared_cache_fault"  # metrics
_SHARED_CACHE_SILENCE_S, _SHARED_CACHE_MIN_BYTES_PER_S = 2, 500e6


def token_header() -> dict[str, str]:
    return {"x-trimtab-token": token} if (token := os.environ.get(DEPLOYMENT_TOKEN)) else {}


def shared_cache_deadline_s(size_bytes: float = 0) -> float:
    """How long a worker waits for that much of the shared tier, before it computes the prompt instead."""
    return _SHARED_CACHE_SILENCE_S + size_bytes / _SHARED_CACHE_MIN_BYTES_PER_S
