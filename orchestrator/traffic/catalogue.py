"""The built-in workloads, by name."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.traffic import prompts
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request
from orchestrator.traffic.trace import MAX_REQUESTS
from orchestrator.traffic.workloads import arrivals, conversations, independent, journeys

_MAX_S = 86_400
_TURNS, _THINKING_S = 8, 10
_VISITS = 4  # of each user, with the same images

# The rate over the run, from 0 to 1, as a multiple of its mean.
ARRIVALS: dict[str, Callable[[float], float]] = {
    "steady": lambda _: 1,
    "ramp": lambda progress: 2 * progress,
    "sine": lambda progress: 1 - 0.8 * math.cos(2 * math.tau * progress),
    "burst": lambda progress: 5.5 if progress * 4 % 1 > 0.9 else 0.5,
}


@dataclass(frozen=True)
class Shape:
    rate: float
    duration_s: float
    input_tokens: int
    output_tokens: int
    arrivals: str | None = None
    seed: int = 0
    images: int = 4
    embedding_shape: tuple[int, ...] = (768,)
    projector: str = "default"


@dataclass(frozen=True)
class Workload:
    requests: Callable[[Iterable[float], Shape, random.Random], Iterable[Request]]
    messages: Callable[[Shape], prompts.Messages] = lambda _: prompts.one_message


def _independent(times: Iterable[float], shape: Shape, rng: random.Random) -> Iterable[Request]:
    return independent(times, shape.input_tokens, shape.output_tokens, rng)


def _chat(times: Iterable[float], shape: Shape, rng: random.Random) -> Iterable[Request]:
    first_blocks = max(shape.input_tokens // TRACE_BLOCK_TOKENS - _TURNS // 2, 1)
    return conversations(times, math.ceil(shape.rate * _THINKING_S), _TURNS, first_blocks, shape.output_tokens, rng)


def _journeys(times: Iterable[float], shape: Shape, rng: random.Random) -> Iterable[Request]:
    return journeys(times, shape.input_tokens, shape.output_tokens, rng)


def _returning(times: Iterable[float], shape: Shape, rng: random.Random) -> Iterable[Request]:
    users = [rng.getrandbits(48) for _ in range(math.ceil(shape.rate * shape.duration_s / _VISITS))]
    return (request._replace(block_ids=(rng.choice(users),)) for request in _independent(times, shape, rng))


WORKLOADS = {
    **dict.fromkeys(ARRIVALS, Workload(_independent)),
    "chat": Workload(_chat, lambda _: prompts.turns),
    "journeys": Workload(_journeys, lambda _: prompts.instruction_and_log),
    "images": Workload(_returning, lambda shape: prompts.with_pictures(shape.images)),
    "embeddings": Workload(
        _returning, lambda shape: prompts.with_embeddings(shape.images, shape.embedding_shape, shape.projector)
    ),
}


def requests_of(workload: str, shape: Shape) -> list[Request]:
    if workload not in WORKLOADS:
        raise InputError(f"--workload: choose one of {', '.join(WORKLOADS)}")
    if not (curve := ARRIVALS.get(shape.arrivals or (workload if workload in ARRIVALS else "steady"))):
        raise InputError(f"--arrivals: choose one of {', '.join(ARRIVALS)}")
    if not (shape.rate > 0 and 0 < shape.duration_s <= _MAX_S and shape.rate * shape.duration_s <= MAX_REQUESTS):
        raise InputError(
            f"--rate and --duration: both must be above 0, for at most a day and {MAX_REQUESTS:,} requests"
        )
    rng = random.Random(shape.seed)
    times = arrivals(lambda time_s: shape.rate * curve(time_s / shape.duration_s), shape.duration_s, rng)
    if not (requests := list(WORKLOADS[workload].requests(times, shape, rng))):
        raise InputError("--rate and --duration: not one request falls into so short a run")
    return requests
