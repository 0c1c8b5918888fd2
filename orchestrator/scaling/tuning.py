"""Every constant of the autoscaler. A time with no unit in its name is in start-ups, the time a pool takes to grow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Estimate
    usual_startup_s: float = 90  # until one has been timed
    min_startup_s: float = 10  # shorter memories would hold too few requests
    startups_kept: int = 9  # their median outvotes a start that hung
    length_memory: float = 0.15  # of mean lengths, which must follow work that moves between pools
    min_requests: float = 65  # behind a mean length, however thin the traffic
    sorted_queue: float = 6  # waiting prompts a worker, behind which the lengths that are served count half
    min_uncached_share: float = 0.02  # of prompt tokens: a last block is always computed
    min_ttft_share: float = 0.2  # of the target, for each pool that comes before the first token
    step_memory: float = 6  # of decode's step times, which must span loads to give a slope
    slope_doubt: float = 0.02  # share of the KV held; steps that differ by less lean to the next
    kv_shares: tuple[float, float] = (1 / 3, 0.95)  # of a decode step, the usual and the largest part that reads KV
    usable_kv: float = 0.9  # share; requests come in lumps, so a worker is full before its last block is
    usual_max_requests: int = 1024  # vLLM's limit, for a worker that states none
    unreachable_step: float = 1.5  # times a lone request's step, to size for when that misses the target
    min_spare_share: float = 0.1  # of a step, for prompts; keeps a tight target from asking for endless workers
    answer_lag: float = 0.4  # of an answer's time, how long ago the running requests came
    held_kv_weight: float = 0.6  # of KV held beyond what arrivals explain; all of it would chase chance
    correction_memory: float = 3  # of how far measurements differ from what the steps promise
    efficiency_trust_s: float = 20  # of saturation, to weigh as much as the steps; a short one is chance
    efficiency_memory_s: float = 400  # a pool that is large enough is never saturated, and shows nothing
    min_efficiency: float = 0.25  # below it something is broken, and more workers will not help
    itl_dead_band: float = 1.1  # times the step time; ITL is measured later than steps, so they never quite agree
    fixed_ttft_share: float = 0.7  # of the mean prompt's time, what nearly every request takes
    late_by: float = 4  # TTFT targets; behind the router's queue, a high mean is a few long prompts that waited
    itl_spread: float = 0.04  # share by which requests' ITLs differ around their mean
    # Forecast
    bins_s: tuple[float, float] = (2, 60)  # fine enough for a burst, and for a job's first minute
    spans_s: tuple[float, float] = (3 * 3600, 15 * 86_400)  # of each; a week must be seen twice
    plan_every: float = 1 / 15  # more often gains nothing on a delay of one start-up
    trend_windows: tuple[float, ...] = (0.35, 1.5, 6.4, 27)  # of the mean loads that predict the next
    trend_weights: tuple[float, ...] = (0.18, 0.45, 0.17, 0.2)  # they add up to one, so a flat load stays flat
    lead_doubt: float = 0.05  # root of workers; a smaller lead of the latest load over those means is chance
    max_lead_gain: float = 3  # times that lead, by which a climb or a fall is taken to go on
    error_memory_s: float = 500  # at the usual start-up; bursts do not speed up with workers, so it grows as the root
    errors_kept: int = 150  # neighbouring errors are alike, so more would add only time
    noise_reach: float = 1.1  # mean deviations by which a load may pass the highest seen
    quantiles: int = 24  # of the load ahead; finer ones change no size
    ttft_tolerance: float = 2.75  # TTFT targets; short prompts go first, so a shorter peak delays few
    itl_tolerance: float = 1.3  # answers' times; ITL is a mean over the answer
    burst_spread: float = 2  # prefill's tolerances, over which its queue spreads a burst before it reaches decode
    silence: float = 4  # without a request, after which bursts are no longer expected
    search_every_s: float = 60  # for a period; it takes milliseconds
    min_period_s: float = 120  # what returns sooner is a burst, and gets a floor
    min_window_s: float = 1200  # in less, two bursts would pass for a pattern
    min_overlap: float = 0.75  # periods that must have been compared with the one before
    recurrence_blur_s: float = 20  # by which a job may be early or late
    surprise_deviations: float = 3  # of the noise, which a rise must pass to count
    min_surprise: float = 0.15  # root of workers; a smaller rise fits in the headroom
    max_unexplained: float = 0.3  # share of the surprises that a period may get wrong
    min_likeness: float = 0.65  # correlation of all rises and falls with those of a period before
    missed_returns: float = 1.5  # that end a pattern: one is a holiday
    # Size. The curves are fits to replays: the share of requests that miss, by the load's excess over the size.
    queue_width: tuple[float, float] = (0.005, 0.28)  # of the knee: at least, and for each root of lumpiness a worker
    queue_slopes: tuple[float, float] = (0.44, 0.21)  # for the excess and its square, which keeps the tail short
    decode_width: tuple[float, float] = (0.007, 0.09)  # as above
    drift: float = 0.5  # more width, as growing answers unbalance workers; a larger pool does not even that out
    decode_cliff: float = 0.45  # share that misses past the knee
    decode_slope: float = 0.6  # for the excess, whose queue outlasts it
    aggregated_width: float = 0.1  # prompts hold up answers at random
    slack: float = 0.25  # roots of the expected load, above it, so that no queue grows for good
    aim: float = 0.85  # share of the error budget to spend; the rest is for what nobody foresees
    budget_memory_s: float = 4 * 3600  # of the error budget
    payback_s: float = 3200  # in which its surplus is spent, or its debt saved up
    min_payback_requests: float = 100  # fewer prove little
    allowances: tuple[float, float, float] = (0.5, 1.45, 3.3)  # least, usual and most, in the target's share of misses
    # Stabilize
    shrink_strictness: float = 0.65  # share of the allowance that a smaller size must meet, so that sizes do not flap
    stabilization_window: float = 0.25  # of wishes, whose largest counts
    shrink_margin: float = 0.8  # roots of the workers that are busy now, which stay beside them
    initial_hold: float = 3  # whoever chose the first sizes may know of load to come; they fade over as long again
    youth: tuple[float, float] = (1.3, 14)  # a further margin for surprises not seen yet, and the time it takes to fade
    panic_queue: float = 1  # TTFT targets' worth of arrivals
    panic_requests: int = 3  # a shorter queue is chance
    panic_memory: float = 0.11  # of the rate that panic mode sizes for
    panic_margin: float = 1.2  # times that load, which may still be rising
    catch_up: float = 0.9  # in which the queue is to be cleared
    schedule_lead: float = 1.25  # some workers start more slowly than the median
    untimed_lead_s: float = 600  # for a schedule, until a start has been timed
    wake_load: float = 0.25  # workers of recurring load, for which an empty pool starts
    budget_steepness: float = 4  # power of a pool's utilization in what it loses with a worker
    incumbency: float = 1.5  # weight of a running worker against a new one, since moving a GPU costs a start-up
