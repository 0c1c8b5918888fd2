"""What the gateway and a frontend each tell of a request, in their own forms."""

from typing import Annotated, Any

import msgspec
from msgspec import Struct

from orchestrator.shared.worker_api import KEY_LENGTH

_MAX_NAME = 300
# What the database cannot hold makes one report unreadable, and does not keep all others from being stored.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Number = Annotated[float, msgspec.Meta(ge=0, le=2**31 - 1)]
Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]


class _Details(Struct):
    cached_tokens: Count | None = None


class Usage(Struct):
    """As chat and completions, `/v1/responses` or `/v1/messages` give it."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None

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
    """The notes that the gateway's scripts make of a request and its answer."""

    ticket: str = ""  # under which the sidecar admitted it
    prompt_estimate: Number | None = None  # tokens, going by the length of its text
    images: Number = 0
    is_stream: bool = False
    max_tokens: Number = 0  # of each answer; 0 if it states none
    prompts: Number = 1
    answers: Number = 1  # prompts times choices
    usage: str | None = None  # as the answer stated it at its end
    begun_prompts: Number = 0  # this and the next three are what a stream's chunks have stated so far
    prompt_tokens: Number = 0
    cached_tokens: Number = 0
    output_tokens: Number = 0
    first_ms: float | None = None
    last_ms: float | None = None
    chunks: Number = 0
    has_failed: bool = False
    has_finished: bool = False
    is_overloaded: bool = False
    has_reached_a_model: bool = False


class GatewayReport(Struct):
    began_ms: float
    total_ms: float = 0
    sent_ms: float | None = None  # after which a frontend had all of it
    body_bytes: int = 0
    status: int = 0
    flags: str = ""
    id: Text | None = None
    key: str | None = None
    client: str | None = None
    path: Text | None = None
    header_model: str | None = None
    body_model: Any = None
    cluster: str | None = None
    meter: Meter = msgspec.field(default_factory=Meter)

    @property
    def variant(self) -> str:
        return (self.cluster or "").partition(" ")[0]  # a batch frontend's cluster has a second word

    @property
    def is_batch(self) -> bool:
        return " " in (self.cluster or "")

    @property
    def client_left(self) -> bool:
        return "DC" in self.flags.split(",")

    def usage(self) -> Usage | None:
        return msgspec.json.decode(self.meter.usage, type=Usage) if self.meter.usage else None


class Workers(Struct):
    prefill_worker_id: int | None = None
    decode_worker_id: int | None = None


class Prefix(Struct):
    trace_block_size: Count = 0
    input_sequence_hashes: list[int] = []


class FrontendReport(Struct):
    """Dynamo makes none for a request with images or several choices, nor for one that it refuses."""

    request_id: Text
    request_received_ms: float
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_tokens: Count = 0
    prefill_wait_time_ms: float | None = None
    ttft_ms: float | None = None  # until prefill had the first token
    kv_transfer_estimated_latency_ms: float = 0  # from then until decode passed it on
    total_time_ms: float = 0
    worker: Workers = msgspec.field(default_factory=Workers)
    replay: Prefix = msgspec.field(default_factory=Prefix)

    @property
    def key(self) -> str:
        """The gateway's. Dynamo adds a number to it for each of several prompts."""
        return self.request_id[:KEY_LENGTH]


class _Event(Struct):
    request: FrontendReport


class _Line(Struct):
    event: _Event


def logged_report(entry: dict[str, Any]) -> GatewayReport:
    """From an entry of Envoy's access log. Raises `msgspec.MsgspecError` if it is none."""
    stated = {name: value for name, value in entry.items() if value not in (None, "-", "")}
    report = msgspec.convert(stated, GatewayReport, strict=False)
    report.body_model = str(report.body_model)[:_MAX_NAME]  # a client can put anything there
    return report


gateway_report = msgspec.msgpack.Decoder(GatewayReport).decode


def frontend_report(line: bytes) -> FrontendReport:
    return msgspec.json.decode(line, type=_Line).event.request
