"""LMCache's HTTP API, which listens on loopback, and the tokens that keep the machine's other users from it."""

import http.client
import os
from contextlib import closing

API_KEY = "LMCACHE_API_KEY"  # a worker's own, which its server reads from the environment
DEPLOYMENT_TOKEN = "TRIMTAB_WORKER_TOKEN"  # the controller's, where no NetworkPolicy guards the workers' ports


def token_header() -> dict[str, str]:
    return {"x-trimtab-token": token} if (token := os.environ.get(DEPLOYMENT_TOKEN)) else {}


def ask_cache(port: int, method: str, path: str, body: str | None = None, timeout_s: float = 60) -> bytes:
    headers = {"Authorization": f"Bearer {os.environ[API_KEY]}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_s)) as connection:
        connection.request(method, path, body, headers)
        if (answer := connection.getresponse()).status != http.client.OK:
            raise OSError(f"LMCache answered {path} with {answer.status}")
        return answer.read()
