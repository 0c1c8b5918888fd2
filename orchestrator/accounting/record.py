"""One request, with none of its text."""

import hashlib

from msgspec import Struct

from orchestrator.accounting.reports import FrontendReport, GatewayReport, Meter
from orchestrator.spec.model import Spec

# No client or model can have such a name.
ANYONE, NO_KEY, NO_MODEL, VERIFY = "(anyone)", "(no key)", "(unknown)", "(verify)"
CLIENT_LEFT, CUT_SHORT = 499, 502
HASH_BYTES = 8
_MAX_ID = 200


class Record(Struct, kw_only=True, gc=False):
    id: str
    time_s: float  # of its arrival
    client: str = ANYONE
    model: str = NO_MODEL  # as the client named it
    variant: str = ""
    route: str = ""
    status: int = 200
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    total_s: float = 0
    gateway_s: float = 0  # being uploaded, or waiting for its model to wake
    queue_s: float | None = None
    ttft_s: float | None = None
    itl_s: float | None = None
    attains: bool | None = None  # None if it succeeded and was not timed
    prefill_worker: int | None = None
    decode_worker: int | None = None
    block_tokens: int = 0
    prefix_hashes: bytes = b""  # one for each block of the prompt, which stands for all before it too


def record_of(outer: GatewayReport, inner: FrontendReport | None, spec: Spec, salt: bytes) -> Record:
    record = _as_routed(inner, salt) if inner else Record(id="", time_s=0)
    _as_answered(record, outer, spec.gateway.has_keys)
    if record.model not in spec.models and not any(record.model in model.adapters for model in spec.models.values()):
        record.model = NO_MODEL
    if record.status != 200:
        record.attains = False
    elif record.ttft_s is not None and (model := spec.models.get(record.variant)):
        record.attains = record.ttft_s <= model.targets.ttft and (record.itl_s or 0) <= model.targets.itl
    return record


def _as_routed(inner: FrontendReport, salt: bytes) -> Record:
    # Dynamo's hashes are the same everywhere, so anyone could test them against a guess at the prompt.
    hashes = (
        hashlib.blake2b(b"%d" % value, digest_size=HASH_BYTES, key=salt).digest()
        for value in inner.replay.input_sequence_hashes
    )
    ttft_ms = None if inner.ttft_ms is None else inner.ttft_ms + inner.kv_transfer_estimated_latency_ms
    gaps = inner.output_tokens - 1
    return Record(
        id=(inner.x_request_id or inner.request_id)[:_MAX_ID],
        time_s=inner.request_received_ms / 1000,
        model=inner.model,
        variant=inner.variant,
        prompt_tokens=inner.input_tokens if inner.ttft_ms is not None else 0,
        cached_tokens=inner.cached_tokens if inner.ttft_ms is not None else 0,
        output_tokens=inner.output_tokens,
        total_s=inner.total_time_ms / 1000,
        queue_s=_seconds(inner.prefill_wait_time_ms),
        ttft_s=_seconds(ttft_ms),
        itl_s=max(inner.total_time_ms - ttft_ms, 0) / gaps / 1000 if ttft_ms is not None and gaps > 0 else None,
        prefill_worker=inner.worker.prefill_worker_id,
        decode_worker=inner.worker.decode_worker_id,
        block_tokens=inner.replay.trace_block_size,
        prefix_hashes=b"".join(hashes),
    )


def _as_answered(record: Record, outer: GatewayReport, has_keys: bool) -> None:
    """What the client saw goes before what the frontend did."""
    meter = outer.meter or Meter()
    record.id, record.time_s, record.total_s = outer.id or "", outer.began_ms / 1000, outer.total_ms / 1000
    record.client = (outer.client or NO_KEY) if has_keys else ANYONE
    record.model, record.route = outer.header_model or str(outer.body_model), (outer.path or "").partition("?")[0]
    record.variant = outer.variant
    record.gateway_s = (outer.total_ms if outer.sent_ms is None else outer.sent_ms) / 1000
    if usage := outer.usage():
        record.prompt_tokens, record.cached_tokens, record.output_tokens = usage.counts()
    else:
        record.output_tokens = record.output_tokens or int(meter.chunks)
    if record.ttft_s is not None:
        record.ttft_s += record.gateway_s
    if meter.first_ms:
        record.ttft_s = max((meter.first_ms - outer.began_ms) / 1000, record.ttft_s or 0)
    if record.itl_s is None and meter.first_ms and meter.last_ms and record.output_tokens > 1:
        record.itl_s = (meter.last_ms - meter.first_ms) / 1000 / (record.output_tokens - 1)
    record.status = status_seen(outer)


def status_seen(outer: GatewayReport) -> int:
    """A stream's own is sent before anything can go wrong."""
    meter = outer.meter or Meter()
    if outer.status in (0, 200) and (meter.has_failed or not meter.has_finished):
        return CLIENT_LEFT if outer.client_left and not meter.has_failed else CUT_SHORT
    return outer.status


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
