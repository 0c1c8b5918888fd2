"""What the session header gains when users come back with the same embeddings, on two real prefill workers."""

import random
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.client import embedding_part, session_headers
from orchestrator.spec.choices import EngineKind
from tests.support.deployment import running
from tests.support.specs import QUICK_CPU, write_spec
from tests.support.vision import SMOLVLM, ask_about, make_assets

USERS, VISITS = 8, 3


def later_visits(up, embeddings, with_header):
    answers = []
    for _ in range(USERS):
        parts = [embedding_part(embeddings + np.float16(random.random()))]
        headers = session_headers([{"content": parts}]) if with_header else None
        answers += [ask_about(up.url, parts, 1, headers=headers) for _ in range(VISITS)][1:]
    hits = fmean(bool((answer.usage.get("prompt_tokens_details") or {}).get("cached_tokens")) for answer in answers)
    return fmean(answer.ttft_s for answer in answers), hits


def main(folder):
    make_assets(engine_python(EngineKind.CPU, print), "smolvlm", folder, *range(2))
    pools, vision = {"prefill": {"min": 2}, "decode": {"max": 1}}, {"projectors": {"full": "./full"}}
    with running(write_spec(folder, source=SMOLVLM, engine=QUICK_CPU, pools=pools, vision=vision)) as up:
        (plain_s, plain), (sticky_s, sticky) = (
            later_visits(up, np.load(folder / "full.npy"), on) for on in (False, True)
        )
    print(f"real (cpu engine, float32), the later {VISITS - 1} visits of {USERS} users with 2 embeddings each")
    print(f"without the header: {plain:.0%} hit, mean TTFT {plain_s * 1000:.0f} ms")
    print(f"with it: {sticky:.0%} hit, {sticky_s * 1000:.0f} ms, {plain_s / sticky_s:.1f}x lower")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
