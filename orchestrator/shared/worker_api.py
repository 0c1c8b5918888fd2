"""The names by which the control plane, clients and workers understand each other."""

import os

WORKER_PACKAGE = "trimtab_worker"  # what `orchestrator.worker` is called in the engine's environment
COMPILE_CACHE = "TRIMTAB_COMPILE_CACHE"  # the variable that names a GPU worker's folder for all that it compiles
EMBEDDING_URL_PREFIX = "data:application/x-embedding;base64,"
ABANDON_ROUTE = "control/abandon"  # below /engine, on a worker's system port
KEY_LENGTH = 36  # of the gateway's id for a request, to which Dynamo adds a number for each of several prompts
DEPLOYMENT_TOKEN = "TRIMTAB_WORKER_TOKEN"  # the controller's, where no NetworkPolicy guards the workers' ports


def token_header() -> dict[str, str]:
    return {"x-trimtab-token": token} if (token := os.environ.get(DEPLOYMENT_TOKEN)) else {}
