"""python -m benchmarks.shared_cache (speed | engine)

`speed` moves chunks through the Valkey that trimtab runs. `engine` times a prompt on a real worker that is new.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from orchestrator.shared.worker_api import SHARED_CACHE_URLS
from orchestrator.worker.shared_cache.tier import Config
from tests.support.client import ask, fresh_prompt
from tests.support.deployment import running
from tests.support.shared_tier import Caller
from tests.support.specs import QUICK_CPU, write_spec
from tests.support.valkey import valkey, with_valkey_on_path

CHUNK_BYTES, CHUNKS, ROUNDS = 256 * 147_456, 16, 5  # a prompt of 4,096 tokens, in Qwen3-8B
PROMPT_TOKENS = 1700


def gigabytes_per_s(call):
    speeds = []
    for _ in range(ROUNDS):
        began_s = time.monotonic()
        assert all(call())
        speeds.append(CHUNKS * CHUNK_BYTES / (time.monotonic() - began_s) / 1e9)
    return median(speeds)


def speed():
    chunks = {index: bytearray(random.randbytes(CHUNK_BYTES)) for index in range(CHUNKS)}
    with valkey(2 * 2**30) as server:
        os.environ[SHARED_CACHE_URLS] = json.dumps([server.url])
        caller = Caller(Config("model", "weights", None, None))
        saving, loading = (gigabytes_per_s(lambda call=call: call(chunks)) for call in (caller.save, caller.load_into))
        caller.tier.close()
    print(f"real, one Valkey over loopback TCP: saves {saving:.2f} GB/s, loads {loading:.2f} GB/s")


def engine():
    with tempfile.TemporaryDirectory() as folder:
        cache, pools = {"cpu": "256Mi", "shared": {"size": "1Gi"}}, {"prefill": {"max": 1}, "decode": {"max": 1}}
        spec = write_spec(Path(folder), engine=QUICK_CPU, cache=cache, pools=pools)
        with running(spec, env=with_valkey_on_path()) as up:
            ask(up.url, "Warm up.")
            prompt = fresh_prompt(PROMPT_TOKENS)
            cold = ask(up.url, prompt, 8)
            up.kill_and_await_restart("prefill-0", 400)
            up.wait_until_answered("Warm up.")
            warm = ask(up.url, prompt, 8)
    print(f"real (cpu engine), {cold.usage['prompt_tokens']} prompt tokens; the same text: {warm.text == cold.text}")
    print(f"cold {cold.ttft_s:.2f} s; on a new worker {warm.ttft_s:.2f} s, {cold.ttft_s / warm.ttft_s:.1f}x sooner")


if __name__ == "__main__":
    {"speed": speed, "engine": engine}[sys.argv[1]]()
