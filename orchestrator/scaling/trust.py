"""Tells usable metrics from broken ones. What cannot be trusted is treated as a failed scrape."""

from orchestrator.scaling.observation import ModelObservation, Traffic

_IMPLAUSIBLE = 1e15


def trusted_traffic(seen: ModelObservation) -> Traffic | None:
    if seen.traffic is None or not seen.traffic.duration_s > 0:
        return None
    numbers = [value for value in vars(seen.traffic).values() if value is not None]
    for pool in seen.pools.values():
        numbers += [pool.router_backlog, pool.finished, pool.kv_capacity_tokens or 0, pool.most_requests or 0]
        for step in pool.steps:
            numbers += step
    # NaN passes through a sum, and a counter that was reset shows as a negative number.
    return seen.traffic if sum(numbers) < _IMPLAUSIBLE and min(numbers) >= 0 else None
