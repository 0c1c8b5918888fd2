"""The chart's gate pod: `python -m orchestrator.control.gate URL DIGEST accepted|serving`.

It is ready once the controller has accepted the spec with that digest, or serves it. Helm, Argo CD and Flux all wait on
a Deployment, and none of them can know what the controller makes of a ConfigMap.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

PORT = 9090
_TIMEOUT_S = 2


def serve(url: str, digest: str, goal: str) -> None:
    is_open = False

    class Probe(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            nonlocal is_open
            try:
                with build_opener(ProxyHandler({})).open(url, timeout=_TIMEOUT_S) as answer:
                    state = json.load(answer)
                is_open = state["spec"] == digest and (goal != "serving" or state["phase"] == "Serving")
            except (OSError, ValueError, KeyError):  # a change of leader is no news of the release
                pass
            self.send_response_only(200 if is_open else 503)
            self.end_headers()

    print(f"Ready once the spec is {goal}. The release's state ConfigMap says what holds it up.", flush=True)
    ThreadingHTTPServer(("", PORT), Probe).serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
