"""Makes a trace heavier or lighter.

Independent requests are played faster. Conversations are not, since more load means more people, who type no faster
than before and whose caches must last as long. They are copied, under ids of their own, or left out.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.traffic.request import Request

MAX_REQUESTS = 2_000_000
_MAX_BRANCHES = 4  # within one conversation: an edited turn, and its last block while that was not yet full
_MAX_SHIFT_S = 30  # of a copy. It keeps the load's rises and falls, and yet arrives at moments of its own


class _Conversation(NamedTuple):
    common_blocks: int  # with which many begin, such as a system prompt
    turns: list[Request]


def at_rate(requests: Sequence[Request], factor: float) -> list[Request]:
    """`factor` times the requests a second. The first is due at time 0."""
    if factor == 1:
        return list(requests)
    conversations = _conversations(requests)
    if len(conversations) == len(requests):
        return [request._replace(due_s=round(request.due_s / factor, 6)) for request in requests]
    if len(requests) * factor > MAX_REQUESTS:
        raise InputError(f"{factor:g} times these conversations are over {MAX_REQUESTS:,} requests; cut the trace")
    # Every factor takes them in one order, so that a higher one has all the requests of a lower one.
    rng, scaled, new_ids = random.Random(0), list[Request](), _ids_beyond(requests)
    rng.shuffle(conversations)
    for index, conversation in enumerate(itertools.cycle(conversations)):
        if len(scaled) >= len(requests) * factor:
            break
        is_original = index < len(conversations)
        scaled += conversation.turns if is_original else _copy(conversation, requests[-1].due_s, new_ids, rng)
    scaled.sort(key=lambda request: request.due_s)
    return [request._replace(due_s=round(request.due_s - scaled[0].due_s, 6)) for request in scaled]


def _conversations(requests: Sequence[Request]) -> list[_Conversation]:
    """Requests belong together if they begin alike beyond what many others begin with."""
    chains = [
        list(itertools.accumulate(one.block_ids[: one.blocks], lambda *pair: hash(pair), initial=0)) for one in requests
    ]
    branches = Counter(parent for parent, _ in {pair for chain in chains for pair in itertools.pairwise(chain)})
    common = {0}
    for chain in chains:
        last_fork = max((depth for depth, prefix in enumerate(chain) if branches[prefix] > _MAX_BRANCHES), default=0)
        common.update(chain[: last_fork + 1])
    found: dict[object, _Conversation] = {}
    for index, (request, chain) in enumerate(zip(requests, chains, strict=True)):
        depth = sum(1 for _ in itertools.takewhile(common.__contains__, chain))
        key = chain[depth] if depth < len(chain) else ("alone", index)
        found.setdefault(key, _Conversation(depth - 1, [])).turns.append(request)
    return list(found.values())


def _ids_beyond(requests: Sequence[Request]) -> Iterator[int]:
    return itertools.count(max(max(request.block_ids, default=0) for request in requests) + 1)


def _copy(conversation: _Conversation, end_s: float, new_ids: Iterator[int], rng: random.Random) -> list[Request]:
    common, turns = conversation
    shift_s = rng.uniform(-min(turns[0].due_s, _MAX_SHIFT_S), min(end_s - turns[-1].due_s + 1, _MAX_SHIFT_S))
    own: dict[int, int] = defaultdict(lambda: next(new_ids))
    return [
        turn._replace(
            due_s=turn.due_s + shift_s,
            block_ids=(*turn.block_ids[:common], *(own[block] for block in turn.block_ids[common:])),
        )
        for turn in turns
    ]
