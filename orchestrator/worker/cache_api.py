"""LMCache's HTTP API, which listens on loopback."""

import http.client
from contextlib import closing


def ask_cache(port: int, method: str, path: str, body: str | None = None, timeout_s: float = 60) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_s)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"} if body else {})
        if (answer := connection.getresponse()).status != http.client.OK:
            raise OSError(f"LMCache answered {path} with {answer.status}")
        return answer.read()
