"""Usage and records, as the control API's messages."""

from collections.abc import Mapping

from msgspec.structs import asdict

from orchestrator.accounting.record import HASH_BYTES, Record
from orchestrator.accounting.totals import Rows, Totals, client_and_model
from orchestrator.control.api import control_pb2 as messages

_MS_PER_HOUR = 3_600_000


def usage_message(rows: Rows, request: messages.UsageRequest, start_s: float, end_s: float) -> messages.Usage:
    usage, total = messages.Usage(start_s=start_s, end_s=end_s), Totals()
    for key, totals in sorted(rows.items(), key=lambda row: (-row[1].tokens, row[0])):
        client, model = client_and_model(key)
        if request.client in ("", client) and request.model in ("", model):
            usage.rows.append(_row(totals, client, model))
            total.add(totals)
    usage.total.CopyFrom(_row(total, "", ""))
    return usage


def record_message(record: Record, worker_names: Mapping[int, str]) -> messages.RequestRecord:
    fields = asdict(record)
    fields["prefix_hashes"] = record.prefix_hashes.hex(" ", HASH_BYTES).split()
    for field in ("prefill_worker", "decode_worker"):
        fields[field] = "" if (number := fields[field]) is None else worker_names.get(number, f"{number:x}")
    return messages.RequestRecord(**fields)


def _row(totals: Totals, client: str, model: str) -> messages.UsageRow:
    return messages.UsageRow(
        client=client,
        model=model,
        requests=totals.requests,
        errors=totals.errors,
        prompt_tokens=totals.prompt_tokens,
        cached_tokens=totals.cached_tokens,
        output_tokens=totals.output_tokens,
        attainment=totals.attained / totals.judged if totals.judged else None,
        untimed=totals.requests - totals.judged,
        gpu_hours=totals.gpu_ms / _MS_PER_HOUR,
        cost=totals.cost_millionths / 10**6 if totals.priced_gpu_ms else None,
        unpriced_gpu_hours=(totals.gpu_ms - totals.priced_gpu_ms) / _MS_PER_HOUR,
    )
