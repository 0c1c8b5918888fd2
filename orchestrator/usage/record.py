"""The record of one request, with none of its text.

The gateway's report makes the record. A frontend's report adds to it whenever it arrives, which may be never.
"""

import hashlib
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.spec.model import Spec
from orchestrator.usage.reports import FrontendReport, GatewayReport

# No client or model can have such a name.
ANYONE, NO_KEY, NO_MODEL, VERIFY = "(anyone)", "(no key)", "(unknown)", "(verify)"
CLIENT_LEFT, CUT_SHORT = 499, 502
HASH_BYTES = 8
_BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000  # a guess that is near the usual models' count for a photograph
_USUAL_ITL_S = 0.05


class CountedBy(StrEnum):
    """Who counted a record's tokens."""

    GATEWAY = "gateway"  # from the usage that the answer stated
    FRONTEND = "frontend"
    NOBODY = "nobody"  # so they are estimated


class Record(Struct, kw_only=True, gc=False):
    id: str
    key: str = ""  # the gateway's own id, under which frontends report
    time_s: float  # of its arrival
    client: str = ANYONE
    model: str = NO_MODEL  # as the client named it
    variant: str = ""
    route: str = ""
    status: int = 200
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    counted_by: str = CountedBy.GATEWAY
    prompt_estimate: int = 0  # this and the next say what was asked for, even if it was refused
    max_tokens: int = 0
    total_s: float = 0
    gateway_s: float = 0  # being uploaded, or held until there was room or its model woke
    queue_s: float | None = None
    ttft_s: float | None = None
    itl_s: float | None = None
    attains: bool | None = None  # None if it succeeded and was not timed
    is_batch: bool = False  # it went through a batch frontend
    is_joined: bool = False  # with a frontend's report
    prefill_worker: str = ""  # Dynamo's ids, in hexadecimal
    decode_worker: str = ""
    block_tokens: int = 0
    prefix_hashes: bytes = b""  # one for each block of the prompt, which stands for all before it too

    @property
    def end_s(self) -> float:
        return self.time_s + self.total_s

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def is_estimated(self) -> bool:
        return self.counted_by == CountedBy.NOBODY and self.tokens > 0


def record_of(report: GatewayReport, spec: Spec) -> Record:
    """With the names and the targets of this spec."""
    record = as_seen_by_the_gateway(report)
    record.client = (report.client or NO_KEY) if spec.gateway.has_keys else ANYONE
    named = report.header_model or str(report.body_model)
    owner = named if named in spec.models else next((n for n, m in spec.models.items() if named in m.adapters), "")
    # A model that answered is a real one, even if it has left the spec since.
    is_real = owner or (report.variant and report.meter.has_reached_a_model)
    record.model, record.variant = named if is_real else NO_MODEL, report.variant or owner
    _judge(record, spec)
    return record


def as_seen_by_the_gateway(report: GatewayReport) -> Record:
    meter = report.meter
    text_tokens = report.body_bytes / _BYTES_PER_TOKEN if meter.prompt_estimate is None else meter.prompt_estimate
    record = Record(
        id=report.id or "",
        key=report.key or "",
        time_s=report.began_ms / 1000,
        route=(report.path or "").partition("?")[0],
        status=status_seen(report),
        is_batch=report.is_batch,
        prompt_estimate=int(text_tokens + meter.images * TOKENS_PER_IMAGE),
        max_tokens=int(meter.max_tokens * meter.answers),
        total_s=report.total_ms / 1000,
        gateway_s=(report.total_ms if report.sent_ms is None else report.sent_ms) / 1000,
    )
    _count_tokens(record, report)
    if meter.first_ms:
        record.ttft_s = max(meter.first_ms - report.began_ms, 0) / 1000
    if meter.first_ms and meter.last_ms and record.output_tokens > 1:
        record.itl_s = (meter.last_ms - meter.first_ms) / 1000 / (record.output_tokens - 1)
    return record


def status_seen(report: GatewayReport) -> int:
    """A stream's own is sent before anything can go wrong."""
    meter = report.meter
    if report.status in (0, 200) and (meter.has_failed or not meter.has_finished):
        return CLIENT_LEFT if report.client_left and not meter.has_failed else CUT_SHORT
    return report.status


def _count_tokens(record: Record, report: GatewayReport) -> None:
    """A request is charged for the work that it caused, however it ended."""
    meter = report.meter
    if usage := report.usage():
        record.prompt_tokens, record.cached_tokens, record.output_tokens = usage.counts()
        return
    record.output_tokens = int(max(meter.output_tokens, meter.chunks))
    if meter.begun_prompts >= meter.prompts:
        record.prompt_tokens, record.cached_tokens = int(meter.prompt_tokens), int(meter.cached_tokens)
        return
    record.counted_by = CountedBy.NOBODY
    has_left_the_gateway = report.sent_ms is not None and bool(report.variant)
    if record.output_tokens or (has_left_the_gateway and record.status == CLIENT_LEFT):
        record.prompt_tokens = max(record.prompt_estimate, int(meter.prompt_tokens))
        if not (record.output_tokens or meter.is_stream):  # nothing of such an answer is seen before its end
            written = int((record.total_s - record.gateway_s) / _USUAL_ITL_S * meter.answers)
            record.output_tokens = min(written, record.max_tokens or written)


def joined(record: Record, report: FrontendReport, spec: Spec, salt: bytes) -> Record:
    """With what a frontend tells of the request, or of one of its several prompts."""
    record = replace(record)
    if record.counted_by == CountedBy.NOBODY:
        record.counted_by = CountedBy.FRONTEND
        record.prompt_tokens = record.cached_tokens = record.output_tokens = 0
    if record.counted_by == CountedBy.FRONTEND and report.ttft_ms is not None:
        record.prompt_tokens += report.input_tokens
        record.cached_tokens += report.cached_tokens
        record.output_tokens += report.output_tokens
    if not record.is_joined:
        record.is_joined = True
        _add_timings(record, report)
        _add_route(record, report, salt)
        _judge(record, spec)
    return record


def _add_timings(record: Record, report: FrontendReport) -> None:
    if report.prefill_wait_time_ms is not None:
        record.queue_s = report.prefill_wait_time_ms / 1000
    if report.ttft_ms is not None:
        ttft_ms = report.ttft_ms + report.kv_transfer_estimated_latency_ms
        record.ttft_s = max(record.gateway_s + ttft_ms / 1000, record.ttft_s or 0)
        if report.output_tokens > 1:
            record.itl_s = max(report.total_time_ms - ttft_ms, 0) / (report.output_tokens - 1) / 1000


def _add_route(record: Record, report: FrontendReport, salt: bytes) -> None:
    workers = (report.worker.prefill_worker_id, report.worker.decode_worker_id)
    record.prefill_worker, record.decode_worker = ("" if number is None else f"{number:x}" for number in workers)
    record.block_tokens = report.replay.trace_block_size
    # Dynamo's hashes are the same everywhere, so anyone could test them against a guess at the prompt.
    record.prefix_hashes = b"".join(
        hashlib.blake2b(b"%d" % value, digest_size=HASH_BYTES, key=salt).digest()
        for value in report.replay.input_sequence_hashes
    )


def _judge(record: Record, spec: Spec) -> None:
    if record.status != 200:
        record.attains = False
    elif record.ttft_s is not None and (model := spec.models.get(record.variant)):
        record.attains = record.ttft_s <= model.targets.ttft and (record.itl_s or 0) <= model.targets.itl
