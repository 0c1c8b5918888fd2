"""What requests add up to: for the database's rows of usage, and for Prometheus's counters."""

from collections.abc import Iterable, Mapping
from heapq import nlargest
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from orchestrator.usage.record import Record

Debts = dict[
    str, tuple[float, float]
]  # by client: the tokens of its budget that it has yet to wait off, and as of when
OTHERS = "(others)"
MAX_NAMED, _HEAVIEST = 100, 10


class Account(NamedTuple):
    """Whom usage is booked to."""

    client: str
    model: str
    variant: str

    @classmethod
    def of(cls, record: Record) -> "Account":
        return cls(record.client, record.model, record.variant)


class Totals(Struct, array_like=True, gc=False):
    requests: int = 0
    errors: int = 0
    judged: int = 0  # all but those that succeeded and were not timed
    attained: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    gpu_ms: int = 0  # whole numbers, so that sums are exact
    priced_gpu_ms: int = 0
    cost_millionths: int = 0
    estimated: int = 0  # requests whose tokens nobody could count

    @classmethod
    def of(cls, record: Record) -> "Totals":
        verdicts = int(record.status != 200), int(record.attains is not None), int(bool(record.attains))
        tokens = record.prompt_tokens, record.cached_tokens, record.output_tokens
        return cls(1, *verdicts, *tokens, estimated=int(record.is_estimated))

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def add(self, other: "Totals", sign: int = 1) -> None:
        for field, amount in zip(self.__struct_fields__, astuple(other), strict=True):
            if amount:
                setattr(self, field, getattr(self, field) + sign * amount)


class Counters(Struct):
    """Totals that only grow. Few clients have series of their own, however many keys there are."""

    rows: dict[str, dict[str, Totals]] = {}  # by client, and then by model
    last_request_s: dict[str, float] = {}  # of the clients that have rows of their own

    def add(self, changes: Iterable[tuple[Account, Totals]], now_s: float) -> None:
        for (client, model, _), totals in changes:
            if client != OTHERS and (client in self.last_request_s or len(self.last_request_s) < MAX_NAMED):
                self.last_request_s[client] = now_s
            name = client if client in self.last_request_s else OTHERS
            self.rows.setdefault(name, {}).setdefault(model, Totals()).add(totals)

    def name_heaviest(self, tokens: Mapping[str, int], now_s: float) -> None:
        """Each takes the place of the lightest, whose totals go to the others' so that the sum never falls."""
        named = self.last_request_s
        for client in nlargest(_HEAVIEST, tokens, key=tokens.__getitem__):
            if client not in named and len(named) >= MAX_NAMED:
                lightest = min(named, key=lambda name: (tokens.get(name, 0), named[name]))
                del named[lightest]
                named[client] = now_s
                self.add(((Account(OTHERS, model, ""), t) for model, t in self.rows.pop(lightest, {}).items()), now_s)
