"""A request to send or replay, and what became of it."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from orchestrator.scaling.goal import LatencyTargets

TRACE_BLOCK_TOKENS = 512


class Request(NamedTuple):
    due_s: float
    input_tokens: int
    output_tokens: int
    # One id per block of the prompt. Requests whose ids begin alike share that prefix; no ids, no sharing.
    block_ids: tuple[int, ...] = ()

    @property
    def block_tokens(self) -> int:
        return TRACE_BLOCK_TOKENS

    @property
    def blocks(self) -> int:
        return -(-self.input_tokens // self.block_tokens)


@cache
def request_type(block_tokens: int) -> type[Request]:
    """For ids of another block size. It is no field, since programs unpack a request into its four."""
    if block_tokens == TRACE_BLOCK_TOKENS:
        return Request
    return type(Request.__name__, (Request,), {"__slots__": (), "block_tokens": block_tokens})


@dataclass(frozen=True, slots=True)
class Outcome:
    due_s: float
    input_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    ttft_s: float | None = None  # from the time when the request was due
    itl_s: float | None = None  # mean; None for an answer of one token
    error: str | None = None
    lateness_s: float = 0  # of the client, in sending it

    def attains(self, targets: LatencyTargets) -> bool:
        if self.error or self.ttft_s is None:
            return False
        return self.ttft_s <= targets.ttft_s and (self.itl_s or 0) <= targets.itl_s
