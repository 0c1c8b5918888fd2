"""What requests add up to."""

from collections.abc import Iterable

from msgspec import Struct

from orchestrator.accounting.record import Record


class Totals(Struct, array_like=True, gc=False):
    requests: int = 0
    errors: int = 0
    judged: int = 0  # all but those that succeeded and were not timed
    attained: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    gpu_ms: int = 0  # whole numbers, which take less room in the store
    priced_gpu_ms: int = 0
    cost_millionths: int = 0

    @classmethod
    def of(cls, record: Record) -> "Totals":
        verdicts = int(record.status != 200), int(record.attains is not None), int(bool(record.attains))
        return cls(1, *verdicts, record.prompt_tokens, record.cached_tokens, record.output_tokens)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def add(self, other: "Totals") -> None:
        for field in self.__struct_fields__:
            setattr(self, field, getattr(self, field) + getattr(other, field))


Rows = dict[str, Totals]  # by `row_key`


def row_key(client: str, model: str) -> str:
    return f"{client}\t{model}"


def client_and_model(key: str) -> tuple[str, str]:
    client, _, model = key.partition("\t")
    return client, model


def add_rows(rows: Rows, more: Iterable[tuple[str, Totals]]) -> Rows:
    for key, totals in more:
        rows.setdefault(key, Totals()).add(totals)
    return rows
