"""Which requests a router's full queue refuses. Dynamo's simulator would end at the first, so it is given no limit.

A replay without the limit shows when each class of the queue can pass a request on. A limited queue is never the
longer one, so it has those chances too, and loses the ones that find it empty.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Sequence

from orchestrator.traffic.request import Outcome

QUEUE_FULL = "refused: the router's queue is full"


def overflowing(
    outcomes: Sequence[Outcome], waits_s: Sequence[float], lengths: Sequence[int], limit_at: Callable[[float], int]
) -> list[Outcome]:
    """`lengths` are where the classes begin, in uncached tokens. `limit_at` gives a class's room at a time."""
    queued = sorted((pair for pair in zip(outcomes, waits_s, strict=True) if pair[1]), key=lambda pair: pair[0].due_s)
    chances: list[tuple[float, int]] = []
    waiting, refused = Counter[int](), []
    for outcome, wait_s in queued:
        while chances and chances[0][0] <= outcome.due_s:
            kind = heapq.heappop(chances)[1]
            waiting[kind] = max(waiting[kind] - 1, 0)
        kind = bisect.bisect(lengths, outcome.input_tokens - outcome.cached_tokens)
        heapq.heappush(chances, (outcome.due_s + wait_s, kind))
        if waiting[kind] < limit_at(outcome.due_s):
            waiting[kind] += 1
        else:
            refused.append(Outcome(outcome.due_s, outcome.input_tokens, error=QUEUE_FULL))
    return refused
