"""Floods of prompts that are short, or mostly cached, on one worker that reads them."""

import itertools
import random
from typing import NamedTuple

from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.request import Request
from orchestrator.traffic.workloads import arrivals
from tests.support.specs import write_spec

DISAGGREGATED, AGGREGATED = {"prefill": {}, "decode": {"min": 4}}, {"aggregated": {}}


class Flood(NamedTuple):
    gpu: str
    pools: dict
    rate: float
    tokens: int
    shared_blocks: tuple = ()


FLOODS = {
    "H100, 120 a second of 200 tokens": Flood("h100", DISAGGREGATED, 120, 200),
    "H100, 1,000 a second of 32 tokens": Flood("h100", DISAGGREGATED, 1000, 32),
    "H100, 200 a second of 1,100 tokens, 1,024 cached": Flood("h100", DISAGGREGATED, 200, 1100, (1, 2)),
    "H100, overloaded by 250 a second of 200 tokens": Flood("h100", DISAGGREGATED, 250, 200),
    "B200, overloaded by 440 a second of 200 tokens": Flood("b200", DISAGGREGATED, 440, 200),
    "H100, aggregated, 120 a second of 200 tokens": Flood("h100", AGGREGATED, 120, 200),
    "H100, aggregated, overloaded by 220 a second of 200 tokens": Flood("h100", AGGREGATED, 220, 200),
}


def flood(rate, tokens, count, rng, shared_blocks=()):
    times = itertools.islice(arrivals(lambda _: rate, 2 * count / rate, rng), count)
    return [Request(due_s, tokens, 8, shared_blocks) for due_s in times]


def replayed(folder, shape, router, count):
    keys = {"source": "Qwen/Qwen3-8B", "pools": shape.pools, "router": router, "simulated": {"gpu": shape.gpu}}
    requests = flood(shape.rate, shape.tokens, count, random.Random(0), shape.shared_blocks)
    with replay_of(load_subject(write_spec(folder, **keys), None), requests, folder) as replay:
        return replay.run().outcomes


def prompts_per_s(outcomes):
    first_tokens_s = [outcome.due_s + outcome.ttft_s for outcome in outcomes if not outcome.error]
    return len(first_tokens_s) / max(first_tokens_s)
