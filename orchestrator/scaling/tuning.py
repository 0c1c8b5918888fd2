"""Every setting of the autoscaler, with its unit and its reason. Users set none of them.

A *start-up* is the time that a new worker takes to turn ready. It is the unit of most times here, because it is the
delay with which any decision takes effect. A *deviation* is a standard deviation of a load's random noise.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Estimate: what a request costs, and so how many workers the arrivals keep busy.

    usual_startup_s: float = 90
    """Assumed until a start has been timed. It is about what a small model takes on a GPU."""
    min_startup_s: float = 10
    """A quicker start counts as this long, since shorter memories would hold too few requests."""
    length_memory_startups: float = 0.15
    """Of the mean lengths. It is short, since they must follow work that moves between the pools."""
    min_sample_requests: float = 65
    """Behind a mean or a share, however thin the traffic. Fewer would make a mean length jump by over a tenth."""
    sorted_queue_requests: float = 6
    """Waiting for each prefill worker, at which the lengths served count half, since short prompts go first."""
    capacity_memory_s: float = 500
    """Of what is learned of the workers' speed. It must span several loads to show how a step grows with its KV."""
    step_prior_share: float = 0.01
    """Of all that a step reads. Steps whose KV differs by less are too alike to show how KV slows a step."""
    usable_kv_share: float = 0.9
    """Of a decode worker's KV. Requests come whole, so a worker is full before its last block is."""
    unreachable_step_ratio: float = 1.5
    """Times a lone request's step. Decode is sized for that, if even a lone request misses the ITL target."""
    min_correction_share: float = 0.2
    """Of a worker's time or of a target, that any correction leaves. Below it, more workers would not help."""
    held_kv_share: float = 0.6
    """Of the KV held beyond what arrivals explain, that counts as load. All of it would chase chance."""
    itl_dead_band_ratio: float = 1.1
    """Of the measured ITL to the step time, below which they count as equal: they are never sampled together."""

    # Forecast: the loads that may come within a start-up, and how likely each is.

    plan_every_startups: float = 0.07
    """Between forecasts. More often gains nothing on a delay of one start-up."""
    shortest_window_s: float = 16
    """Of the means of the load. A shorter one holds too few requests, and the queue absorbs what it would show."""
    change_deviations: float = 3
    """By which a recent mean must differ from a longer one to count as a change. Less would follow noise."""
    error_memory_s: float = 1000
    """Of the forecast's past errors. A surge that came once is provided for about this long."""
    mix_memory_s: float = 3600
    """For which requests that have become much cheaper for a pool are expected to turn costly again."""
    ttft_tolerance_targets: float = 5
    """For which prefill may be overloaded while few requests miss, since short prompts go first."""
    itl_tolerance_answers: float = 2
    """For which decode may be overloaded while few requests miss. KV takes an answer to fill, and ITL is a mean."""
    silence_startups: float = 2
    """Without a request, after which bursts are no longer expected."""
    min_period_s: float = 120
    """Load that returns sooner is a burst, and gets standing headroom. No worker could stop and start in between."""
    period_blur_s: float = 20
    """By which a recurring job may be early or late."""
    min_period_correlation: float = 0.65
    """Of the load's rises and falls with those of a period before. Random bursts seldom reach it."""

    # Size: the fewest workers at which few enough requests miss.

    aim_share: float = 0.6
    """Of the misses that the target allows, to size for. The rest is the reserve for surges that nobody foresees."""
    budget_memory_s: float = 14_400
    """Of the error budget. While the misses over this time are near all that the target allows, the aim is stricter."""
    margin_gain_per_s: float = 0.00025
    """Share of its load that a pool's margin gains, for each allowed share of misses beyond the aim, or loses."""
    max_margin_share: float = 0.5
    """Of the load. If that much more does not stop the misses, they are not for want of workers."""
    prefill_spread: float = 0.4
    """Deviations of a prefill pool's utilization for each root of a prompt's share of the TTFT target. Lengths vary."""
    decode_spread: float = 0.5
    """Likewise for a decode worker's, by a request's share of it. Answers grow after the router has placed them."""
    aggregated_spread: float = 0.1
    """A further deviation of an aggregated worker's utilization, since prompts hold up answers at random."""

    # Stabilize: change little, and never the wrong way.

    shrink_strictness_share: float = 0.5
    """Of the aim, which a smaller size must meet. Between the two sizes a pool stays as it is, and does not flap."""
    stabilization_startups: float = 0.5
    """For which a smaller size must have been enough, as in the HPA's stabilization window."""
    initial_hold_startups: float = 3
    """For which the first sizes are kept. Whoever chose them may know of load to come, and nothing is learned yet."""
    catch_up_startups: float = 0.5
    """In which new workers are to clear a queue. Any sooner would start workers that find it gone."""
    incumbency_ratio: float = 1.5
    """A running worker's weight against a new one under the GPU budget, since moving a GPU costs a start-up."""
