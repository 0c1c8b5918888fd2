"""Kubernetes' HorizontalPodAutoscaler with its default behaviour, on busy prefill workers and decode's KV use."""

import math
from collections import defaultdict, deque
from statistics import fmean

SYNC_S, STABILIZATION_S, TOLERANCE = 15, 300, 0.1
BUSY_TARGET, KV_TARGET = 0.7, 0.6


class Hpa:
    def __init__(self, bounds):
        self.bounds, self.changes = bounds, 0
        self.samples, self.proposals = defaultdict(list), defaultdict(deque)

    def __call__(self, time_s, seen):
        sizes = {role: self.size(time_s, role, pool) for role, pool in seen.pools.items()}
        self.changes += any(size != seen.pools[role].workers.desired for role, size in sizes.items())
        return sizes

    def size(self, time_s, role, pool):
        if role.decodes:
            self.samples[role].append(sum(s.kv_tokens for s in pool.steps) / pool.kv_capacity_tokens / KV_TARGET)
        else:
            self.samples[role].append(sum(s.prefill_tokens > 0 for s in pool.steps) / BUSY_TARGET)
        current, proposals = pool.workers.desired, self.proposals[role]
        if not proposals:  # as the controller does, so that a quiet start shrinks nothing
            proposals.append((time_s, current))
        if time_s % SYNC_S:
            return current
        needed = fmean(self.samples.pop(role))
        proposals.append((time_s, current if abs(needed / current - 1) <= TOLERANCE else math.ceil(needed)))
        while proposals[0][0] < time_s - STABILIZATION_S:
            proposals.popleft()
        if proposals[-1][1] > current:
            size = min(proposals[-1][1], max(2 * current, current + 4))
        else:
            size = min(max(size for _, size in proposals), current)
        return min(max(size, self.bounds[role].least), self.bounds[role].most)
