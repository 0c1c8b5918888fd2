"""Estimate, second half: arrivals times the worker-seconds that a request takes are a pool's load, in workers."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.pools import Role
from orchestrator.scaling.averages import Ewma, kept
from orchestrator.scaling.capacity import Capacity, decoder, kv_room, learn, reads_a_prompt
from orchestrator.scaling.goal import Bounds, LatencyTargets
from orchestrator.scaling.observation import ModelObservation, PoolObservation, Traffic
from orchestrator.scaling.tuning import Tuning


class Tick(NamedTuple):
    """What every stage is given, of one model."""

    seen: ModelObservation
    targets: LatencyTargets
    bounds: Mapping[Role, Bounds]
    startup_s: float
    tuning: Tuning


class Estimates(Struct, frozen=True):
    capacity: Capacity = Capacity()
    input_tokens: Ewma = Ewma()
    output_tokens: Ewma = Ewma()
    cached_share: Ewma = Ewma()
    ttft_s: Ewma = Ewma()
    usual_rate: Ewma = Ewma()  # requests a second, as are the next two
    latest_rate: Ewma = Ewma()
    answered_rate: Ewma = Ewma()  # at which the requests came that are being answered now
    efficiency: Ewma = Ewma(1)  # of saturated prefill workers, against what their steps promise
    itl_stretch: Ewma = Ewma(1)  # measured ITL over decode's step time
    local_share: Ewma = Ewma()  # of prompt tokens, those that decode workers read
    encoding: tuple[Ewma, Ewma] = (Ewma(), Ewma())  # busy encode workers, and the requests a second behind that
    backlog: int = 0  # in the router, at the last observation
    served_tokens: Ewma = Ewma()  # of prompts, whatever the queue. Those that come are at least as long


class Demand(NamedTuple):
    load: float  # of this tick's arrivals
    worker_s: float  # for each request
    tolerance_s: float  # a shorter peak makes nobody miss
    lumpiness: float  # a request's part in what one worker does within the target
    in_use: float  # workers that are busy now
    waiting: int
    out_of_reach: str | None = None  # why no number of workers meets the target
    growth: float = 0  # share of a request's KV that comes after the router has chosen its worker


def update(old: Estimates, tick: Tick, traffic: Traffic) -> Estimates:
    seen, startup_s, t = tick.seen, tick.startup_s, tick.tuning
    elapsed_s, rate = traffic.duration_s, traffic.arrivals / traffic.duration_s
    reader, writer = _pools(seen)

    # Short prompts leave a queue first, so those that are served meanwhile say little of those that come.
    trust = 1 / (1 + (reader.router_backlog / (t.sorted_queue * (reader.workers.ready or 1))) ** 2)

    def lengths(mean: Ewma, value: float | None, count: float, trust: float = trust) -> Ewma:
        recently = kept(trust * elapsed_s, t.length_memory * startup_s)
        return mean.added(value, trust * count, max(recently, kept(trust * count, t.min_requests)))

    served_tokens = lengths(old.served_tokens, traffic.mean_input_tokens, traffic.measured, trust=1)
    input_tokens = lengths(old.input_tokens, traffic.mean_input_tokens, traffic.measured)
    slowly, keep = kept(elapsed_s, t.correction_memory * startup_s), kept(elapsed_s, startup_s)
    steps = [s for s in writer.steps if s.decode_requests and s.duration_s and not reads_a_prompt(s)]
    step_s = sum(s.duration_s * s.decode_requests for s in steps) / (sum(s.decode_requests for s in steps) or 1)
    local, remote = (
        sum(s.prefill_tokens / s.duration_s for s in pool.steps if reads_a_prompt(s) and s.duration_s)
        for pool in (writer, reader)
    )
    new = Estimates(
        learn(old.capacity, reader.steps, writer.steps, elapsed_s / startup_s, trust, t),
        Ewma(max(input_tokens.mean, served_tokens.mean), input_tokens.weight),
        lengths(old.output_tokens, traffic.mean_output_tokens, traffic.measured),
        lengths(old.cached_share, traffic.cached_share, traffic.arrivals),
        lengths(old.ttft_s, traffic.mean_ttft_s, traffic.measured),
        old.usual_rate.followed(rate, elapsed_s, t.correction_memory * startup_s),
        old.latest_rate.followed(rate, elapsed_s, max(t.panic_memory * startup_s, t.bins_s[0])),
        old.answered_rate.followed(rate, elapsed_s, t.answer_lag * _answer_s(old, tick.targets.itl_s)),
        itl_stretch=old.itl_stretch.added(
            traffic.mean_itl_s and step_s and traffic.mean_itl_s / step_s,
            traffic.measured * bool(reader is not writer and step_s and not local),
            slowly,
        ),
        local_share=old.local_share.added(local / (local + remote or 1), local + remote, keep),
        backlog=reader.router_backlog,
        served_tokens=served_tokens,
    )
    # Time that is lost between steps shows only while the router always has a prompt to send.
    ready = reader.workers.ready * reader.ranks
    is_saturated = 0 < ready < min(old.backlog, new.backlog) and not (reader is writer or _waiting(writer, t) or local)
    served = (rate + (old.backlog - new.backlog) / elapsed_s) * prompt_s(new, t) / (ready or 1)
    counts = is_saturated and not (traffic.shares_workers or traffic.is_partial)
    trust_s, lasting = t.efficiency_trust_s, kept(elapsed_s, t.efficiency_memory_s)
    promised = old.efficiency.added(1, trust_s * (1 - lasting if old.efficiency.weight else 1), lasting)
    if pool := seen.pools.get(Role.ENCODE):
        now = sum(step.prefill_tokens for step in pool.steps), max(pool.finished, traffic.measured) / elapsed_s
        busy, requests = (mean.followed(x, elapsed_s, startup_s) for mean, x in zip(old.encoding, now, strict=True))
        new = replace(new, encoding=(busy, requests))
    return replace(new, efficiency=promised.added(served, counts * elapsed_s, 1))


def demands(known: Estimates, tick: Tick, traffic: Traffic) -> Mapping[Role, Demand]:
    seen, targets, t = tick.seen, tick.targets, tick.tuning
    reader, writer = _pools(seen)
    rate, latest = traffic.arrivals / traffic.duration_s, known.latest_rate.mean
    read_s = (alone_s := prompt_s(known, t)) / min(max(known.efficiency.mean, t.min_efficiency), 1)
    encode_s = min(known.encoding[0].mean / (known.encoding[1].mean or math.inf), known.ttft_s.mean)
    too_slow = f"an idle worker takes {alone_s:.2g} s for the average prompt" if alone_s > targets.ttft_s else None

    def queue(pool: PoolObservation, worker_s: float, waiting: int, out_of_reach: str | None) -> Demand:
        allowed_s = targets.ttft_s * max(worker_s / (read_s + encode_s or 1), t.min_ttft_share)
        tolerance_s, each_s = t.ttft_tolerance * max(allowed_s, 2 * worker_s), worker_s / pool.ranks
        lumpiness = min(worker_s / allowed_s, 1) / pool.ranks
        return Demand(rate * each_s, each_s, tolerance_s, lumpiness, latest * each_s, waiting, out_of_reach)

    one = decoder(known.capacity, writer, targets.itl_s / max(known.itl_stretch.mean / t.itl_dead_band, 1), t)
    output, context = known.output_tokens.mean, known.capacity.context_tokens.mean
    if traffic.shares_workers:  # the workers' steps are partly a batch's
        context = known.input_tokens.mean + output / 2
    answer_s, full = output * context / one.reads_per_s, _waiting(writer, t)
    local = 1 if reader is writer else known.local_share.mean
    worker_s = (answer_s + local * read_s / one.spare_share) / writer.ranks
    # Answers that are longer than the last ones show in the KV that is held, minutes before they end.
    surplus = one.busy_workers - known.answered_rate.mean * answer_s
    is_telling = not (full or traffic.shares_workers or (surplus < 0 and reader.router_backlog > reader.workers.ready))
    load = rate * worker_s + is_telling * t.held_kv_weight * surplus / writer.ranks
    stalls = f"a lone request takes {one.alone_s * 1000:.0f} ms per token" if one.alone_s >= targets.itl_s else None
    tolerance_s = min(t.itl_tolerance * _answer_s(known, targets.itl_s), tick.startup_s)
    in_use = latest * worker_s if traffic.shares_workers else one.busy_workers / writer.ranks
    growth = output / (known.input_tokens.mean + output or 1)
    writing = Demand(load, worker_s, tolerance_s, 1 / one.requests / writer.ranks, in_use, 0, stalls, growth)
    queued = reader.router_backlog + (0 if traffic.shares_workers else sum(s.queued_prefills for s in reader.steps))
    if reader is writer:
        return {Role.AGGREGATED: writing._replace(waiting=queued + full, out_of_reach=stalls or too_slow)}
    reading = queue(reader, (1 - local) * read_s, queued, too_slow)
    writing = writing._replace(tolerance_s=max(tolerance_s, t.burst_spread * reading.tolerance_s))
    waiting = writer.router_backlog + (0 if traffic.shares_workers else full)
    found = {Role.PREFILL: reading, Role.DECODE: writing._replace(waiting=waiting)}
    if pool := seen.pools.get(Role.ENCODE):
        found[Role.ENCODE] = queue(pool, encode_s, pool.backlog, None)
    return found


def _pools(seen: ModelObservation) -> tuple[PoolObservation, PoolObservation]:
    """The one that reads prompts, and the one that writes answers."""
    whole = seen.pools.get(Role.AGGREGATED)
    return whole or seen.pools[Role.PREFILL], whole or seen.pools[Role.DECODE]


def prompt_s(known: Estimates, t: Tuning) -> float:
    uncached = known.input_tokens.mean * max(1 - known.cached_share.mean, t.min_uncached_share)
    # After a few tiny steps the speed looks far too low, but no prompt took longer than its TTFT.
    return min(uncached / (known.capacity.prefill_tokens_per_s.mean or math.inf), known.ttft_s.mean or math.inf)


def _answer_s(known: Estimates, itl_s: float) -> float:
    return max(known.output_tokens.mean * itl_s, 1)


def _waiting(pool: PoolObservation, t: Tuning) -> int:
    """vLLM also calls a request queued while its KV is on the way, so only those on a full worker count."""
    room, slots = kv_room(pool, t), pool.most_requests or math.inf
    full = (s for s in pool.steps if s.kv_tokens + s.queued_kv_tokens > room or s.decode_requests >= slots)
    return sum(step.queued_decodes for step in full)
