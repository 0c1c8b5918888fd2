"""What the gateway and a frontend each tell of a request, in their own forms."""

from typing import Any

import msgspec
from msgspec import Struct


class _Details(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    """As chat and completions, `/v1/responses` or `/v1/messages` give it."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. Anthropic's input leaves out what the cache has."""
        details, read = self.prompt_tokens_details or self.input_tokens_details, self.cache_read_input_tokens or 0
        prompt = (self.prompt_tokens or self.input_tokens or 0) + read + (self.cache_creation_input_tokens or 0)
        return (
            prompt,
            (details.cached_tokens or 0) if details else read,
            self.completion_tokens or self.output_tokens or 0,
        )


class Meter(Struct):
    """The notes of `answers.lua`."""

    usage: str | None = None
    first_ms: float | None = None
    last_ms: float | None = None
    chunks: float = 0
    has_failed: bool = False
    has_finished: bool = False
    is_overloaded: bool = False
    has_reached_a_model: bool = False


class GatewayReport(Struct):
    began_ms: float
    total_ms: float = 0
    sent_ms: float | None = None  # after which a frontend had all of it
    status: int = 0
    flags: str = ""
    id: str | None = None
    key: str | None = None
    client: str | None = None
    path: str | None = None
    header_model: str | None = None
    body_model: Any = None
    cluster: str | None = None
    meter: Meter | None = None

    @property
    def variant(self) -> str:
        return (self.cluster or "").partition(" ")[0]  # a batch frontend's cluster has a second word

    @property
    def client_left(self) -> bool:
        return "DC" in self.flags.split(",")

    def usage(self) -> Usage | None:
        return msgspec.json.decode(self.meter.usage, type=Usage) if self.meter and self.meter.usage else None


class Workers(Struct):
    prefill_worker_id: int | None = None
    decode_worker_id: int | None = None


class Prefix(Struct):
    trace_block_size: int = 0
    input_sequence_hashes: list[int] = []


class FrontendReport(Struct):
    """Dynamo makes none for a request with images or several choices, nor for one that it refuses."""

    request_id: str
    request_received_ms: float
    model: str = ""
    x_request_id: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    prefill_wait_time_ms: float | None = None
    ttft_ms: float | None = None  # until prefill had the first token
    kv_transfer_estimated_latency_ms: float = 0  # from then until decode passed it on
    total_time_ms: float = 0
    worker: Workers = msgspec.field(default_factory=Workers)
    replay: Prefix = msgspec.field(default_factory=Prefix)
    variant: str = ""


class _Event(Struct):
    request: FrontendReport


class _Line(Struct):
    event: _Event


def gateway_report(entry: dict[str, Any]) -> GatewayReport:
    stated = {name: value for name, value in entry.items() if value not in (None, "-", "")}
    return msgspec.convert(stated, GatewayReport, strict=False)


def frontend_report(entry: dict[str, Any]) -> FrontendReport:
    report = msgspec.json.decode(entry["line"], type=_Line).event.request
    report.variant = str(entry["variant"])
    return report
