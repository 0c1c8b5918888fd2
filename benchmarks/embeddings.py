"""TTFT for pixels against embeddings, with SmolVLM on the real CPU engine. No prompt is sent twice."""

import tempfile
import time
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np

from orchestrator.backends.local.engine_env import engine_python
from orchestrator.client import embedding_part
from orchestrator.spec.choices import EngineKind
from orchestrator.worker.vision.embeddings import project_part
from orchestrator.worker.vision.projector import Projector
from tests.support.deployment import running
from tests.support.specs import QUICK_CPU, write_spec
from tests.support.vision import SMOLVLM, ask_about, colour_of, make_assets, unseen_picture

# Pictures' colours take turns, so every fourth has the same.
SINGLES = [[index] for index in range(4)]
TENS = [list(range(start, 44, 4)) for start in (4, 5)]


def measure(up, label, tokens, questions):
    answers = [(ask_about(up.url, parts), colour) for parts, colour in questions]
    ttft_s = median(answer.ttft_s for answer, _ in answers)
    right = sum(colour in answer.text.lower() for answer, colour in answers)
    print(
        f"{label}: TTFT {ttft_s * 1000:,.0f} ms, {tokens} visual tokens per image, {right} of {len(answers)} right",
        flush=True,
    )
    return ttft_s, [answer.text for answer, _ in answers]


def main(folder):
    make_assets(engine_python(EngineKind.CPU, print), "smolvlm", folder, "--compact", *chain(*SINGLES, *TENS))
    full, compact = np.load(folder / "full.npy"), np.load(folder / "compact.npy")
    ways = {
        "pixels": (64, lambda indexes: list(map(unseen_picture, indexes))),
        "full embeddings": (64, lambda indexes: [embedding_part(full[indexes], "full")]),
        "compact embeddings": (1, lambda indexes: [embedding_part(compact[indexes], "compact")]),
    }
    vision = {"projectors": {"full": "./full", "compact": "./compact"}}
    pools = {"prefill": {"max": 1}, "decode": {"max": 1}}
    print("real (cpu engine, float32)")
    with running(write_spec(folder, source=SMOLVLM, engine=QUICK_CPU, pools=pools, vision=vision)) as up:
        ask_about(up.url, [unseen_picture(999), embedding_part(compact[-1] + 0.01, "compact")])
        for groups in (SINGLES, TENS):
            seen = {
                name: measure(up, f"{len(groups[0])} x {name}", tokens, [(parts(g), colour_of(g[0])) for g in groups])
                for name, (tokens, parts) in ways.items()
            }
            (pixels_s, answers), (full_s, same), (compact_s, _) = seen.values()
            print(
                f"  full {pixels_s / full_s:.1f}x lower, same answers: {answers == same};",
                f"compact {pixels_s / compact_s:.0f}x lower",
            )
        measure(
            up,
            "250 x compact embeddings",
            1,
            [([embedding_part(compact[start::4], "compact")], colour_of(start)) for start in range(4)],
        )
    url, projectors = (
        embedding_part(np.resize(compact, (2000, 768)))["image_url"]["url"],
        {"p": Projector(folder / "compact", 576)},
    )
    began_s = time.monotonic()
    project_part(url, projectors, 2000)
    print(f"2,000 compact embeddings are decoded and projected in {(time.monotonic() - began_s) * 1000:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
