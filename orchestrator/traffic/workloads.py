"""Synthetic traffic: when requests come, and what they look like."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator

from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request

_RATE_STEP_S = 0.05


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
