"""The control API's calls about usage and records: each is a query of the database, made into a message."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from msgspec.structs import asdict

from orchestrator.control.api import control_pb2 as messages
from orchestrator.errors import InputError
from orchestrator.usage.queries import Queries, Span
from orchestrator.usage.record import HASH_BYTES, Record
from orchestrator.usage.schema import HOUR_S, KEPT_S
from orchestrator.usage.totals import Account, Totals
from orchestrator.usage.writes import Event

PAGE_RECORDS = 1000
_MS_PER_HOUR = 3_600_000
_MAX_ROWS = 500_000
_MAX_UINT32 = 2**32 - 1


def span_of(start_s: float, end_s: float) -> Span:
    if not (math.isfinite(start_s) and start_s < end_s):
        raise InputError("--since must be before --until")
    return Span(start_s, end_s)


def span_asked_for(request: messages.UsageRequest | messages.RequestsRequest, now_s: float) -> Span:
    start_s = request.start_s if request.HasField("start_s") else max(now_s - (request.since_s or math.inf), 0)
    if start_s > now_s:
        raise InputError("--since must be in the past")
    return span_of(start_s, request.end_s if request.HasField("end_s") else math.inf)


def usage_message(queries: Queries, request: messages.UsageRequest, now_s: float) -> messages.Usage:
    span = queries.exact(span_asked_for(request, now_s))
    if span.start_s >= span.end_s:
        raise InputError(
            "Usage is kept by the hour, and by the minute for 2 hours; ask for a span that holds a whole one"
        )
    cuts_s = sorted(
        {
            queries.exact(Span(cut_s)).start_s
            for cut_s in request.cuts_s
            if span.start_s < cut_s < min(span.end_s, now_s)
        }
    )
    first_s, whole, periods, rows = queries.first_usage_s() or now_s, defaultdict[Account, Totals](Totals), [], 0
    for start_s, end_s in pairwise(dict.fromkeys([span.start_s, *cuts_s, span.end_s])):
        found = queries.usage(Span(start_s, end_s), request.client, request.model) if end_s > first_s else {}
        if (rows := rows + len(found)) > _MAX_ROWS:
            raise InputError(f"That is more than {_MAX_ROWS:,} rows; ask for a shorter span, or for one client")
        for account, totals in found.items():
            whole[account].add(totals)
        if found and request.cuts_s:
            periods.append(_usage_of(found, start_s, min(end_s, now_s)))
    end_s = min(span.end_s, now_s)
    usage = _usage_of(whole, max(span.start_s, first_s) if first_s < end_s else span.start_s, end_s)
    usage.periods.extend(periods)
    usage.gaps.extend(_gaps(queries, span))
    usage.problems.extend(_limits_of_usage(queries, [span.start_s, *cuts_s, end_s], first_s, now_s))
    return usage


def history_message(
    queries: Queries, span: Span, model: str, variants: Collection[str], now_s: float
) -> messages.History:
    history = messages.History(model=model, requests=queries.count(span, variants), gaps=_gaps(queries, span))
    history.time_s, history.gpu_hours = now_s, sum(queries.gpu_ms(span, name) for name in variants) / _MS_PER_HOUR
    history.events.extend(_event_message(event, variants) for event in queries.events(span))
    if (expired_s := queries.state.expired_until_s) and expired_s >= span.start_s:
        history.problems.append(
            f"The records up to {_day(expired_s)} have expired; `records` in the spec says when they do"
        )
    return history


def record_message(
    record: Record, worker_names: Mapping[int, str], *, with_hashes: bool = True
) -> messages.RequestRecord:
    fields = {
        name: value
        for name, value in asdict(record).items()
        if name not in ("key", "counted_by", "is_joined", "is_batch")
    }
    fields["prefix_hashes"] = record.prefix_hashes.hex(" ", HASH_BYTES).split() if with_hashes else []
    for name in ("prefill_worker", "decode_worker"):
        fields[name] = fields[name] and worker_names.get(int(fields[name], 16), fields[name])
    for name in ("prompt_tokens", "output_tokens", "prompt_estimate", "max_tokens"):
        fields[name] = min(fields[name], _MAX_UINT32)
    return messages.RequestRecord(**fields, is_estimated=record.is_estimated)


def _usage_of(found: Mapping[Account, Totals], start_s: float, end_s: float) -> messages.Usage:
    by_model, total = defaultdict[tuple[str, str], dict[str, Totals]](dict), Totals()
    for (client, model, variant), totals in sorted(found.items(), key=lambda item: item[0]):
        by_model[client, model][variant] = totals
        total.add(totals)
    rows = []
    for (client, model), variants in by_model.items():
        together = Totals()
        for totals in variants.values():
            together.add(totals)
        rows.append(row := _row(together, client, model))
        row.variants.extend(_row(totals, client, model, variant) for variant, totals in variants.items())
    rows.sort(key=lambda row: -row.prompt_tokens - row.output_tokens)
    return messages.Usage(start_s=start_s, end_s=end_s, rows=rows, total=_row(total, "", ""))


def _row(totals: Totals, client: str, model: str, variant: str = "") -> messages.UsageRow:
    return messages.UsageRow(
        client=client,
        model=model,
        variant=variant,
        requests=totals.requests,
        errors=totals.errors,
        prompt_tokens=totals.prompt_tokens,
        cached_tokens=totals.cached_tokens,
        output_tokens=totals.output_tokens,
        attainment=totals.attained / totals.judged if totals.judged else None,
        untimed=totals.requests - totals.judged,
        estimated=totals.estimated,
        gpu_hours=totals.gpu_ms / _MS_PER_HOUR,
        cost=totals.cost_millionths / 10**6 if totals.priced_gpu_ms else None,
        unpriced_gpu_hours=(totals.gpu_ms - totals.priced_gpu_ms) / _MS_PER_HOUR,
    )


def _gaps(queries: Queries, span: Span) -> list[messages.Gap]:
    return [messages.Gap(**gap._asdict()) for gap in queries.gaps(span)]


def _limits_of_usage(queries: Queries, edges_s: list[float], first_s: float, now_s: float) -> Iterator[str]:
    if (coarse_s := queries.state.coarse_until_s) and any(first_s < edge_s < coarse_s for edge_s in edges_s):
        yield f"Before {_day(coarse_s)}, an earlier release kept whole days or more, which count at their start"
    if edges_s[0] and edges_s[0] < (oldest_s := now_s - KEPT_S[HOUR_S]):
        yield f"Usage from before {_day(oldest_s)} is no longer kept"


def _event_message(event: Event, variants: Collection[str]) -> messages.Event:
    message = messages.Event(time_s=event.time_s, text=event.text, is_alert=event.is_alert)
    for sums, sizes in ((message.desired, event.desired), (message.ready, event.ready)):
        for role, size in (pool for name in variants for pool in sizes.get(name, {}).items()):
            sums[role.value] += size
    return message


def _day(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(time_s))
