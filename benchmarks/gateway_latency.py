"""What the gateway adds to a request, side by side with direct calls to the same mock frontend."""

import http.client
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.client import CLIENT_CERTIFICATES
from tests.support.deployment import running
from tests.support.otlp import otlp_receiver
from tests.support.specs import linear_profile, write_spec

PAIRS, KEY = 1500, "sk-benchmark-0123456789"
BODY = json.dumps({"model": "m", "messages": [{"role": "user", "content": "time " * 400}], "max_tokens": 1}).encode()


def timed(connection):
    began_s = time.perf_counter()
    connection.request(
        "POST", "/v1/chat/completions", BODY, {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    )
    answer = connection.getresponse()
    assert answer.read() and answer.status == 200
    return (time.perf_counter() - began_s) * 1000


def main(folder, collector):
    (folder / "keys").write_text(f"me: {KEY}\n")
    terms = {"me": {"priority": "high", "tokensPerMinute": 10**9}}
    top = {
        "gateway": {"keysFile": "keys", "requestsPerMinute": 10**6, "clients": terms},
        "tracing": {"endpoint": collector},
    }
    keys = {
        "engine": {"kind": "mock"},
        "pools": {"aggregated": {"max": 1}},
        "simulated": {"profile": linear_profile(folder, 0, 0.1, 0)},
    }
    with running(write_spec(folder, top, **keys)) as up:
        own = up.frontend_url()
        ways = [
            http.client.HTTPSConnection(own.removeprefix("https://"), context=CLIENT_CERTIFICATES[own]),
            http.client.HTTPConnection(up.url.removeprefix("http://")),
        ]
        times_ms = {way: [] for way in ways}
        for _ in range(PAIRS):
            for way in random.sample(ways, 2):
                times_ms[way].append(timed(way))
    direct, through = map(median, times_ms.values())
    print(
        f"real Envoy with keys, limits, records and tracing; mock worker, median of {PAIRS}:",
        f"direct {direct:.2f} ms, gateway {through:.2f} ms, {through - direct:+.2f} ms",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, otlp_receiver() as (address, _):
        main(Path(name), address)
