"""Makes synthetic traffic: when requests come, what they look like, and the built-in workloads by name."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.traffic import prompts
from orchestrator.traffic.rates import MAX_REQUESTS
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request

_RATE_STEP_S = 0.05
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


def arrivals(rate_at: Callable[[float], float], duration_s: float, rng: random.Random) -> Iterator[float]:
    """A Poisson process whose rate, in requests a second, changes with time."""
    until_next = rng.expovariate(1)
    for step in range(math.ceil(duration_s / _RATE_STEP_S)):
        expected = rate_at(step * _RATE_STEP_S) * _RATE_STEP_S
        while until_next < expected:
            yield (step + until_next / expected) * _RATE_STEP_S
            until_next += rng.expovariate(1)
        until_next -= expected


def independent(times: Iterable[float], input_tokens: int, output_tokens: int, rng: random.Random) -> Iterator[Request]:
    """Requests that share no prefix, with lengths from half to one and a half times the means."""
    for due_s in times:
        prompt, answer = (max(1, round(mean * rng.uniform(0.5, 1.5))) for mean in (input_tokens, output_tokens))
        yield Request(due_s, prompt, answer)


def conversations(
    times: Iterable[float], users: int, turns: int, first_blocks: int, output_tokens: int, rng: random.Random
) -> Iterator[Request]:
    """Each request is the next turn of one of `users` conversations, whose history grows by a block a turn."""
    new_ids = itertools.count(rng.getrandbits(48))
    histories: list[tuple[int, ...]] = [()] * users
    for due_s in times:
        user = rng.randrange(users)
        history = histories[user] if len(histories[user]) < first_blocks + turns - 1 else ()
        histories[user] = (*history, *itertools.islice(new_ids, 1 if history else first_blocks))
        yield Request(due_s, len(histories[user]) * TRACE_BLOCK_TOKENS, output_tokens, histories[user])


def journeys(times: Iterable[float], input_tokens: int, output_tokens: int, rng: random.Random) -> Iterator[Request]:
    """One long instruction that all share, and then each user's own activity log."""
    instruction = tuple(rng.getrandbits(48) for _ in range(max(round(0.6 * input_tokens / TRACE_BLOCK_TOKENS), 1)))
    shared = len(instruction) * TRACE_BLOCK_TOKENS
    for log in independent(times, max(input_tokens - shared, 32), output_tokens, rng):
        yield log._replace(input_tokens=shared + log.input_tokens, block_ids=instruction)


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
