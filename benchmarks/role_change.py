"""How soon a real vLLM worker on the CPU takes a request in its new role, beside how long it took to start."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.client import ask, fresh_prompt
from tests.support.deployment import running
from tests.support.load import repeatedly
from tests.support.roles import POOLS, change_to
from tests.support.specs import QUICK_CPU, write_spec

CLIENTS = 3


def main(folder):
    spec = write_spec(folder, engine=QUICK_CPU, roleChange=True, pools=POOLS, targets={"ttft": "60s", "itl": "5s"})
    began_s = time.monotonic()
    with running(spec) as up, ExitStack() as clients:
        startup_s = time.monotonic() - began_s
        for _ in range(CLIENTS):
            clients.enter_context(repeatedly(lambda: ask(up.url, fresh_prompt(10), 4), 0))
        times_s = [change_to(up, role) for role in ("decode", "prefill") * 5]
    print(f"real, on the CPU\nten changes: {', '.join(f'{seconds:.1f}' for seconds in times_s)} s")
    median_s = statistics.median(times_s)
    print(f"median {median_s:.1f} s, longest {max(times_s):.1f} s; a start takes {startup_s / median_s:.0f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
