"""Estimate: how many workers the arriving requests keep busy.

A pool's *load* is the arrival rate times the worker-seconds that one request takes. Those seconds are learned from the
engines' own steps and from the lengths of recent requests, so no profiling run is needed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.pools import Role
from orchestrator.scaling.goal import Bounds, Cache, LatencyTargets
from orchestrator.scaling.observation import ModelObservation, PoolObservation, Step, Traffic
from orchestrator.scaling.state import Capacity, Estimates, Ewma, kept
from orchestrator.scaling.tuning import Tuning

_VLLM_MAX_REQUESTS = 1024  # its default, for a worker that states no limit


class Tick(NamedTuple):
    """What every stage is given, of one model."""

    seen: ModelObservation
    targets: LatencyTargets
    bounds: Mapping[Role, Bounds]
    startup_s: float
    tuning: Tuning
    cache: Cache
    changes_roles: bool
    speculates: bool

    @property
    def prefill(self) -> PoolObservation:
        return self.seen.pools.get(Role.AGGREGATED) or self.seen.pools[Role.PREFILL]

    @property
    def decode(self) -> PoolObservation:
        return self.seen.pools.get(Role.AGGREGATED) or self.seen.pools[Role.DECODE]


class Demand(NamedTuple):
    """What the traffic asks of one pool."""

    load: float  # of this tick's arrivals, in workers
    worker_s: float  # for each request
    tolerance_s: float  # an overload that is shorter than this makes few requests miss
    request_share: float  # one request's part in all that a worker can do within the target
    in_use: float  # workers that are busy now
    waiting: int  # requests
    out_of_reach: str | None = None  # why no number of workers meets the target
    growing_share: float = 0  # of a request's KV, what comes after the router has chosen its worker
    rewarming: float = 0  # the load that each worker adds when it leaves with its cache, or joins without one


class _FullDecoder(NamedTuple):
    """A decode worker whose step takes as long as the ITL target, or whose KV is full."""

    kv_reads_per_s: float = math.inf  # in tokens. The KV held would be a poor measure: it piles up as steps slow down
    requests: float = 1
    alone_s: float = 0  # a step with one request
    spare_share: float = 1  # of a step, what that request leaves for prompts
    busy_workers: float = 0  # like it, to do what the pool does now


def update(old: Estimates, tick: Tick, traffic: Traffic) -> Estimates:
    # Short prompts leave a queue first, so those that are served meanwhile say little of those that come.
    queue_depth = tick.prefill.router_backlog / (tick.tuning.sorted_queue_requests * (tick.prefill.workers.ready or 1))
    typicality = 1 / (1 + queue_depth**2)
    new = replace(old, capacity=_learn_capacity(old.capacity, tick, traffic.duration_s, typicality))
    new = _learn_lengths(new, tick, traffic, typicality)
    new = _follow_rates(new, tick, traffic)
    return _learn_corrections(new, tick, traffic)


def demands(known: Estimates, tick: Tick, traffic: Traffic) -> Mapping[Role, Demand]:
    targets, tuning = tick.targets, tick.tuning
    alone_s = _prefill_alone_s(known)
    prefill_s = alone_s / min(max(known.efficiency.mean, tuning.min_correction_share), 1)
    too_slow = f"an idle worker takes {alone_s:.2g} s for the average prompt" if alone_s > targets.ttft_s else None
    # A batch's rows queue on the workers too, and they do not count.
    queued = tick.prefill.router_backlog
    queued += 0 if traffic.shares_workers else sum(step.queued_prefills for step in tick.prefill.steps)

    if Role.AGGREGATED in tick.seen.pools:
        both = _decode_demand(known, tick, traffic, prefill_s)
        waiting = queued + _waiting_on_full_workers(tick)
        return {
            Role.AGGREGATED: both._replace(
                waiting=waiting, rewarming=_rewarming(known, tick), out_of_reach=both.out_of_reach or too_slow
            )
        }

    busy_encoders, encoded_per_s = (mean.mean for mean in known.encoding)
    encode_s = min(busy_encoders / (encoded_per_s or math.inf), known.ttft_s.mean)

    def before_the_first_token(pool: PoolObservation, service_s: float, waiting: int) -> Demand:
        """Encode and prefill share the TTFT target, by the time that each takes."""
        own_target_s = targets.ttft_s * max(service_s / (prefill_s + encode_s or 1), tuning.min_correction_share)
        worker_s = service_s / pool.ranks
        return Demand(
            load=traffic.arrivals / traffic.duration_s * worker_s,
            worker_s=worker_s,
            tolerance_s=tuning.ttft_tolerance_targets * max(own_target_s, 2 * service_s),
            request_share=min(service_s / own_target_s, 1) / pool.ranks,
            in_use=known.latest_rate.mean * worker_s,
            waiting=waiting,
        )

    local_share = known.local_share.mean
    prefill = before_the_first_token(tick.prefill, (1 - local_share) * prefill_s, queued)
    decode = _decode_demand(known, tick, traffic, local_share * prefill_s)
    found = {
        Role.PREFILL: prefill._replace(out_of_reach=too_slow, rewarming=_rewarming(known, tick)),
        # Prefill's queue spreads a burst out before it reaches decode.
        Role.DECODE: decode._replace(tolerance_s=max(decode.tolerance_s, 2 * prefill.tolerance_s)),
    }
    if encode := tick.seen.pools.get(Role.ENCODE):
        found[Role.ENCODE] = before_the_first_token(encode, encode_s, encode.backlog)
    return found


def _learn_capacity(old: Capacity, tick: Tick, elapsed_s: float, typicality: float) -> Capacity:
    """Nothing fades while a pool is idle, so the first few steps after a silence do not outweigh all that is known."""
    tuning = tick.tuning

    # Steps are sampled by time, so the plain mean of their speeds is the throughput of a busy worker.
    speeds = [
        step.prefill_tokens / step.duration_s for step in tick.prefill.steps if step.prefill_tokens and step.duration_s
    ]
    prefill_speed = old.prefill_tokens_per_s
    if speeds:
        prefill_speed = prefill_speed.added(sum(speeds) / len(speeds), len(speeds), kept(elapsed_s, tick.startup_s))

    # A step that also prefills says nothing of decode's own speed.
    points = [
        (s.kv_tokens, s.duration_s) for s in tick.decode.steps if s.kv_tokens and s.duration_s and not s.has_prefill
    ]
    moments = old.moments
    if points:
        sums = map(sum, zip(*((x, y, x * x, x * y) for x, y in points), strict=True))
        keep = kept(elapsed_s, tuning.capacity_memory_s)
        moments = tuple(m.added(total / len(points), len(points), keep) for m, total in zip(moments, sums, strict=True))

    context = old.context_tokens
    if running := sum(step.decode_requests for step in tick.decode.steps):
        mean_tokens = sum(step.kv_tokens for step in tick.decode.steps) / running
        keep = kept(typicality * elapsed_s, tuning.length_memory_startups * tick.startup_s)
        context = context.added(mean_tokens or None, typicality * running, keep)
    return Capacity(prefill_speed, moments, context)


def _learn_lengths(old: Estimates, tick: Tick, traffic: Traffic, typicality: float) -> Estimates:
    tuning = tick.tuning

    def learned(mean: Ewma, value: float | None, count: float, trust: float = typicality) -> Ewma:
        keep_by_time = kept(trust * traffic.duration_s, tuning.length_memory_startups * tick.startup_s)
        keep_by_count = kept(trust * count, tuning.min_sample_requests)
        return mean.added(value, trust * count, max(keep_by_time, keep_by_count))

    # When arrivals stop, the answers that end last are the longest, and say nothing of those that will come.
    arriving_share = min(old.latest_rate.mean / old.answered_rate.mean, 1) if old.answered_rate.mean else 1
    served_tokens = learned(old.served_tokens, traffic.mean_input_tokens, traffic.measured, trust=1)
    input_tokens = learned(old.input_tokens, traffic.mean_input_tokens, traffic.measured)
    return replace(
        old,
        served_tokens=served_tokens,
        input_tokens=input_tokens._replace(mean=max(input_tokens.mean, served_tokens.mean)),
        output_tokens=learned(
            old.output_tokens, traffic.mean_output_tokens, traffic.measured, typicality * arriving_share
        ),
        cached_share=learned(old.cached_share, traffic.cached_share, traffic.arrivals),
        ttft_s=learned(old.ttft_s, traffic.mean_ttft_s, traffic.measured),
    )


def _follow_rates(old: Estimates, tick: Tick, traffic: Traffic) -> Estimates:
    elapsed_s, rate = traffic.duration_s, traffic.arrivals / traffic.duration_s
    reading_share = sum(step.has_prefill for step in tick.prefill.steps) / (len(tick.prefill.steps) or 1)
    mean_age_s = _answer_s(old, tick.targets) / 2  # of the requests that are being answered
    new = replace(
        old,
        usual_rate=old.usual_rate.followed(rate, elapsed_s, tick.tuning.capacity_memory_s),
        latest_rate=old.latest_rate.followed(rate, elapsed_s, tick.tuning.shortest_window_s / 2),
        reading_share=old.reading_share.followed(reading_share, elapsed_s, tick.tuning.shortest_window_s / 2),
        answered_rate=old.answered_rate.followed(_served_per_s(old, tick, traffic), elapsed_s, mean_age_s),
    )
    if not (encode := tick.seen.pools.get(Role.ENCODE)):
        return new
    busy = old.encoding[0].followed(sum(step.prefill_tokens for step in encode.steps), elapsed_s, tick.startup_s)
    finished = old.encoding[1].followed(max(encode.finished, traffic.measured) / elapsed_s, elapsed_s, tick.startup_s)
    return replace(new, encoding=(busy, finished))


def _learn_corrections(old: Estimates, tick: Tick, traffic: Traffic) -> Estimates:
    """Of how far the pools fall short of what their steps promise."""
    prefill, decode, tuning, elapsed_s = tick.prefill, tick.decode, tick.tuning, traffic.duration_s
    keep = kept(elapsed_s, tuning.capacity_memory_s)

    local_speed, remote_speed = _prefill_speed(decode.steps), _prefill_speed(prefill.steps)
    all_speed = local_speed + remote_speed
    local_share = old.local_share.added(local_speed / (all_speed or 1), all_speed, kept(elapsed_s, tick.startup_s))
    pools_are_apart = prefill is not decode and not local_speed

    decoding = [step for step in decode.steps if step.decode_requests and step.duration_s and not step.has_prefill]
    stretch = None
    if (pools_are_apart or tick.speculates) and decoding and traffic.mean_itl_s:
        step_s = sum(s.duration_s * s.decode_requests for s in decoding) / sum(s.decode_requests for s in decoding)
        stretch = traffic.mean_itl_s / step_s
    # Steps shorten at once when the load falls, while the answers that end were still written at the old pace.
    is_steady = old.latest_rate.mean > old.answered_rate.mean / 2
    itl_stretch = old.itl_stretch.added(stretch, traffic.measured, keep) if stretch and is_steady else old.itl_stretch

    # Time that is lost between steps shows only while the router always has a prompt to send.
    ready = prefill.workers.ready * prefill.ranks
    decode_is_full = decode.steps and all(step.kv_tokens > _usable_kv_tokens(decode, tuning) for step in decode.steps)
    is_held_up = decode_is_full or _waiting_on_full_workers(tick)
    is_saturated = 0 < ready < min(old.backlog, prefill.router_backlog) and not is_held_up
    is_telling = is_saturated and pools_are_apart and not (traffic.shares_workers or traffic.is_partial)
    # Without saturation, the efficiency drifts back to what the steps promise. A short spell does not outweigh that.
    promise_weight = tuning.shortest_window_s * (1 - keep if old.efficiency.weight else 1)
    efficiency = old.efficiency.added(1, promise_weight, keep)
    if is_telling:
        efficiency = efficiency.added(_served_per_s(old, tick, traffic) * _prefill_alone_s(old) / ready, elapsed_s, 1)
    return replace(
        old, local_share=local_share, itl_stretch=itl_stretch, efficiency=efficiency, backlog=prefill.router_backlog
    )


def _decode_demand(known: Estimates, tick: Tick, traffic: Traffic, local_prefill_s: float) -> Demand:
    pool, targets, tuning = tick.decode, tick.targets, tick.tuning
    # With speculation a step writes several tokens, and the measured ITL is that much shorter than a step.
    steps_per_token = min(known.itl_stretch.mean, 1) if tick.speculates else 1
    step_target_s = targets.itl_s / steps_per_token / max(known.itl_stretch.mean / tuning.itl_dead_band_ratio, 1)
    full = _full_decoder(known.capacity, pool, step_target_s, tuning)

    # Each of an answer's steps reads all of that request's KV.
    output_tokens, context_tokens = known.output_tokens.mean, known.capacity.context_tokens.mean
    if traffic.shares_workers:  # the workers' steps are partly a batch's
        context_tokens = known.input_tokens.mean + output_tokens / 2
    answer_s = output_tokens * steps_per_token * context_tokens / full.kv_reads_per_s
    worker_s = (answer_s + local_prefill_s / full.spare_share) / pool.ranks
    load = traffic.arrivals / traffic.duration_s * worker_s

    # Answers that are longer than the last ones show in the KV that is held, minutes before they end.
    unexplained = full.busy_workers - known.answered_rate.mean * answer_s
    waiting = 0 if traffic.shares_workers else _waiting_on_full_workers(tick)
    if not (waiting or traffic.shares_workers):
        load += tuning.held_kv_share * unexplained / pool.ranks

    alone_s = full.alone_s * steps_per_token
    is_too_slow = alone_s >= targets.itl_s and (known.itl_stretch.weight > 0 or not tick.speculates)
    too_slow = f"a lone request takes {alone_s * 1000:.0f} ms per token" if is_too_slow else None
    return Demand(
        load=load,
        worker_s=worker_s,
        tolerance_s=min(tuning.itl_tolerance_answers * _answer_s(known, targets), tick.startup_s),
        request_share=1 / full.requests / pool.ranks,
        in_use=known.latest_rate.mean * worker_s if traffic.shares_workers else full.busy_workers / pool.ranks,
        waiting=pool.router_backlog + waiting,
        out_of_reach=too_slow,
        growing_share=output_tokens / (known.input_tokens.mean + output_tokens or 1),
    )


def _full_decoder(capacity: Capacity, pool: PoolObservation, step_target_s: float, tuning: Tuning) -> _FullDecoder:
    if not (capacity.moments[0].mean and (context_tokens := capacity.context_tokens.mean)):
        return _FullDecoder()
    empty_s, per_token_s = _step_line(capacity, pool.kv_capacity_tokens, tuning)

    def reads_per_s(kv_tokens: float) -> float:
        return kv_tokens / (empty_s + per_token_s * kv_tokens)

    alone_s = empty_s + per_token_s * context_tokens
    step_s = step_target_s if alone_s < step_target_s else tuning.unreachable_step_ratio * alone_s
    within_the_target = (step_s - empty_s) / per_token_s if per_token_s else math.inf
    within_its_slots = (pool.most_requests or _VLLM_MAX_REQUESTS) * context_tokens
    held_tokens = max(min(within_the_target, within_its_slots, _usable_kv_tokens(pool, tuning)), context_tokens)
    return _FullDecoder(
        kv_reads_per_s=reads_per_s(held_tokens),
        requests=held_tokens / context_tokens,
        alone_s=alone_s,
        spare_share=max(1 - alone_s / step_s, tuning.min_correction_share),
        busy_workers=sum(reads_per_s(step.kv_tokens) for step in pool.steps) / reads_per_s(held_tokens),
    )


def _step_line(capacity: Capacity, kv_capacity_tokens: int | None, tuning: Tuning) -> tuple[float, float]:
    """A decode step's seconds with no KV, and for each KV token: a ridge regression over the recent steps."""
    kv_tokens, step_s, squares, products = (moment.mean for moment in capacity.moments)
    # A step reads the weights and the KV. Until steps show otherwise, the weights equal half of a full KV cache.
    weights_in_tokens = kv_capacity_tokens / 2 if kv_capacity_tokens else 2 * kv_tokens
    prior_slope = step_s / (weights_in_tokens + kv_tokens)
    prior_weight = (tuning.step_prior_share * (kv_tokens + weights_in_tokens)) ** 2
    covariance, variance = products - kv_tokens * step_s, squares - kv_tokens**2
    slope = (covariance + prior_weight * prior_slope) / (variance + prior_weight)
    # Every step reads the weights too, so some of it is always fixed.
    slope = min(max(slope, 0), (1 - tuning.step_prior_share) * step_s / kv_tokens)
    return step_s - slope * kv_tokens, slope


def _prefill_alone_s(known: Estimates) -> float:
    """What an idle worker takes for the average prompt."""
    uncached_tokens = known.input_tokens.mean * (1 - known.cached_share.mean) + 1
    by_speed_s = uncached_tokens / (known.capacity.prefill_tokens_per_s.mean or math.inf)
    # After a few tiny steps the speed looks far too low, but no prompt took longer than its TTFT.
    return min(by_speed_s, known.ttft_s.mean or math.inf)


def _rewarming(known: Estimates, tick: Tick) -> float:
    """What a worker's cache saves must be computed again if it leaves, but no more than that cache holds."""
    pool, speed = tick.prefill, known.capacity.prefill_tokens_per_s.mean
    if tick.cache is Cache.SHARED or not (speed and pool.workers.ready):
        return 0
    hit_tokens_per_s = known.usual_rate.mean * known.input_tokens.mean * known.cached_share.mean
    lost_per_s = hit_tokens_per_s / pool.workers.ready / pool.ranks
    if tick.cache is Cache.ENGINE:
        lost_per_s = min(lost_per_s, (pool.kv_capacity_tokens or math.inf) / tick.startup_s)
    # A prefix that many share is cached on the other workers too, and means do not tell how many do.
    return min(lost_per_s / speed, tick.tuning.min_correction_share)


def _served_per_s(old: Estimates, tick: Tick, traffic: Traffic) -> float:
    """The requests that have left the router's queue, or never stood in it."""
    return max(traffic.arrivals + old.backlog - tick.prefill.router_backlog, 0) / traffic.duration_s


def _prefill_speed(steps: Sequence[Step]) -> float:
    return sum(step.prefill_tokens / step.duration_s for step in steps if step.has_prefill and step.duration_s)


def _answer_s(known: Estimates, targets: LatencyTargets) -> float:
    return max(known.output_tokens.mean * targets.itl_s, 1)


def _usable_kv_tokens(pool: PoolObservation, tuning: Tuning) -> float:
    return tuning.usable_kv_share * (pool.kv_capacity_tokens or math.inf)


def _waiting_on_full_workers(tick: Tick) -> int:
    """vLLM also calls a request queued while its KV is on the way, so only those on a full worker count."""
    room, slots = _usable_kv_tokens(tick.decode, tick.tuning), tick.decode.most_requests or math.inf
    queuing = (step for step in tick.decode.steps if step.queued_decodes)
    return sum(
        s.queued_decodes for s in queuing if s.kv_tokens + s.queued_kv_tokens > room or s.decode_requests >= slots
    )
