"""Makes a cache hit take its time, which Dynamo's simulator does not.

The simulator times a hit as if the prompt were only its uncached part, though that part attends to all the rest. And
it fails or hangs if its shared tier is slow. So it gets a shared tier without delays, and requests that are changed:

- The end of a cached prefix gets new block ids. Computing it again takes as long as the attention would.
- A request comes later by the time that its hit takes to load. A hit that would load too late gets new ids altogether.
"""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.shared.worker_api import shared_cache_deadline_s
from orchestrator.sizing.profile import read_profile
from orchestrator.traffic.request import Request

_LONGEST_PROMPT = 10**8


@dataclass(frozen=True)
class SharedTier:
    tokens: int
    local_tokens: int  # what one worker holds itself, and need not load
    bytes_per_token: int
    bytes_per_s: float  # for all workers together, loading and saving


@dataclass(frozen=True)
class HitCosts:
    profile: Path | None
    shared: SharedTier | None


class Surcharge(NamedTuple):
    """What was done to one request, so that its outcome can be told as its client would see it."""

    loading_s: float = 0
    recomputed_tokens: int = 0  # that stand in for the attention, and so count as cached
    kept_tokens: int = 0  # of its hit. If the simulator finds fewer, the hit did not reach the recomputed ones


def with_hit_costs(requests: Iterable[Request], costs: HitCosts) -> list[tuple[Request, Surcharge]]:
    """In the order in which they then come."""
    attention = _Attention(costs.profile) if costs.profile else None
    link = _Link(costs.shared) if costs.shared else None
    # By prefix, the ids of the request that first had it. Each conversation thus goes on from its own changed ids.
    first_ids: dict[int, tuple[int, ...]] = {}
    new_ids, changed = itertools.count(), []
    for request in requests:
        prefixes = list(itertools.accumulate(request.block_ids[: request.blocks], _chained, initial=0))[1:]
        hit, loading_s = _leading(prefixes, first_ids), 0.0
        if link:
            hit, loading_s = link.serve(request, prefixes)
        recomputed = min(attention.blocks_for(request, hit), hit) if attention and hit else 0
        kept = first_ids[prefixes[hit - 1]][: hit - recomputed] if hit else ()
        ids = (*kept, *itertools.islice(new_ids, len(prefixes) - len(kept)))
        first_ids |= dict.fromkeys(prefixes[hit:], ids)
        surcharge = Surcharge(loading_s, recomputed * request.block_tokens, len(kept) * request.block_tokens)
        changed.append((request._replace(due_s=request.due_s + loading_s, block_ids=ids), surcharge))
    return sorted(changed, key=lambda pair: pair[0].due_s)


def _chained(prefix: int, block: int) -> int:
    return hash((prefix, block))


def _leading(prefixes: Sequence[int], held: Container[int]) -> int:
    return sum(1 for _ in itertools.takewhile(held.__contains__, prefixes))


class _Attention:
    def __init__(self, path: Path) -> None:
        profile = read_profile(path)
        tokens, times_ms = profile.prompt_tokens, np.maximum.accumulate(profile.prefill_ms)
        # Beyond the profile, times are extrapolated linearly.
        slope = (times_ms[-1] - times_ms[-2]) / (tokens[-1] - tokens[-2]) if len(tokens) > 1 else 0
        self._tokens = np.append(tokens, _LONGEST_PROMPT)
        self._times_ms = np.append(times_ms, times_ms[-1] + slope * (_LONGEST_PROMPT - tokens[-1]))
        self._owed_tokens = 0.0  # since only whole blocks can be computed again

    def blocks_for(self, request: Request, hit_blocks: int) -> int:
        cached = min(hit_blocks * request.block_tokens, request.input_tokens)
        whole_ms, cached_ms = np.interp([request.input_tokens, cached], self._tokens, self._times_ms)
        # The rest of a prompt takes what the whole does, less what its beginning does, but for a step's fixed time.
        rest_ms = whole_ms - cached_ms + self._times_ms[0]
        as_long_as_tokens = float(np.interp(rest_ms, self._times_ms, self._tokens))
        self._owed_tokens += max(min(as_long_as_tokens, request.input_tokens) - (request.input_tokens - cached), 0)
        blocks, self._owed_tokens = divmod(self._owed_tokens, request.block_tokens)
        return int(blocks)


class _Link:
    """The shared tier, as a cache that evicts the least recently used block, behind one queue."""

    def __init__(self, tier: SharedTier) -> None:
        self._tier, self._free_s = tier, 0.0
        self._local, self._shared = OrderedDict[int, None](), OrderedDict[int, None]()

    def serve(self, request: Request, prefixes: Sequence[int]) -> tuple[int, float]:
        """The blocks of its hit, and how long it waits for them."""
        local, shared = _leading(prefixes, self._local), _leading(prefixes, self._shared)
        hit, loading_s = local, 0.0
        if shared > local:
            loading_s, is_in_time = self._transfer(request, shared - local)
            hit = shared if is_in_time else local
        _, is_saved = self._transfer(request, request.blocks - hit)
        # A prompt without ids shares nothing, but takes room all the same.
        blocks = [*prefixes, *(hash((request.due_s, index)) for index in range(request.blocks - len(prefixes)))]
        _use(self._local, blocks, self._tier.local_tokens // request.block_tokens)
        _use(self._shared, blocks if is_saved else blocks[:shared], self._tier.tokens // request.block_tokens)
        return hit, loading_s

    def _transfer(self, request: Request, blocks: int) -> tuple[float, bool]:
        """How long it takes, and whether it ends before a worker would give it up."""
        size_bytes = blocks * request.block_tokens * self._tier.bytes_per_token
        needs_s = max(self._free_s - request.due_s, 0) + size_bytes / self._tier.bytes_per_s
        took_s = min(needs_s, shared_cache_deadline_s(size_bytes))
        self._free_s = max(self._free_s, request.due_s + took_s)
        return took_s, needs_s <= took_s


def _use(cache: OrderedDict[int, None], blocks: Sequence[int], capacity: int) -> None:
    for block in blocks:
        cache[block] = None
        cache.move_to_end(block)
    while len(cache) > capacity:
        cache.popitem(last=False)
