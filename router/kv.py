"""Settings of Dynamo's router, for both of its ends: the frontend that routes and the workers that report."""

import json
from dataclasses import dataclass
from typing import Any

_LIVE_QUANTUM = 100  # live prompt tokens that leave the queue for each one of a batch
# A worker is sent prompts until it has more than this many tokens left to read. Fewer leave its steps too small to
# fill a GPU, which costs throughput when prompts are short; more take the choice of the next prompt from the queue.
# In tokens, because `prefill_busy_threshold_frac` is a share of the engine's step limit, which differs by GPU.
_BUSY_TOKENS = 1280
_SESSION_TTL_S = 600
_QUEUE_POLICIES = {"shortest-first": "wspt", "in-order": "fcfs"}


@dataclass(frozen=True)
class RouterSettings:
    kv_aware: bool
    block_size: int
    migration_limit: int
    queue: str  # `shortest-first`, `in-order` or `none`
    most_waiting: int

    def frontend_arguments(self, *, has_peers: bool) -> list[str]:
        return [
            f"--router-mode={'kv' if self.kv_aware else 'round-robin'}",
            f"--kv-cache-block-size={self.block_size}",
            f"--migration-limit={self.migration_limit}",
            # For requests with a session header: the router cannot see that two images are the same.
            f"--router-session-affinity-ttl-secs={_SESSION_TTL_S}",
            "--router-session-affinity-mode=soft",
            # Frontends that do not share their view of the load all pick the same worker.
            *(["--router-replica-sync"] if has_peers and self.kv_aware else []),
        ]

    def queue_policy(self) -> str | None:
        """The text of a `--router-policy-config` file, which holds requests back while every worker is busy."""
        if not self.kv_aware or self.queue not in _QUEUE_POLICIES:
            return None
        live = {
            "name": "default",
            "policy_family": "standard",
            "cache_bucket": "all",
            "queue_policy": _QUEUE_POLICIES[self.queue],
            "prefill_busy_threshold": _BUSY_TOKENS,
            "quantum": _LIVE_QUANTUM,
            "request_queue_limit_per_worker": self.most_waiting,
        }
        batch = {"name": "batch", "queue_policy": "fcfs", "prefill_busy_threshold": _BUSY_TOKENS, "quantum": 1}
        buckets = [{"min_tokens": 0, "bucket": "all"}]
        return json.dumps(
            {"default_policy_family": "standard", "uncached_isl_buckets": buckets, "policy_classes": [live, batch]}
        )

    def worker_events(self, port: int) -> dict[str, Any] | None:
        """vLLM's `--kv-events-config`. Without it the router still runs, but never sees a cached prefix."""
        if not self.kv_aware:
            return None
        # vLLM binds an endpoint only if it holds a wildcard; it connects to any other.
        return {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv-events", "endpoint": f"tcp://*:{port}"}
