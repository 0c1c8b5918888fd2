"""Settings of Dynamo's router, for both of its ends: the frontend that routes and the workers that report."""

import json
from dataclasses import dataclass
from typing import Any

# Prompts queue in order of arrival with those of like length, and the classes take turns. Each is √2 times as long as
# the one before and gets half its tokens a turn, so short prompts go first and yet none starves, as under `wspt`.
_LENGTHS = (0, *(round(256 * 2 ** (step / 2)) for step in range(15)))
_LEAST_QUANTUM = 4  # tokens of the longest live prompts that leave the queue for each one of a batch
_MOST_QUANTUM = 2048  # a class with more would keep its turn while shorter prompts wait
# A worker is sent prompts until it has more than this many tokens left to read. Fewer leave its steps too small to
# fill a GPU, which costs throughput when prompts are short; more take the choice of the next prompt from the queue.
# In tokens, because `prefill_busy_threshold_frac` is a share of the engine's step limit, which differs by GPU.
_BUSY_TOKENS = 1280
_SESSION_TTL_S = 600
_QUEUE_LENGTHS = {"shortest-first": _LENGTHS, "in-order": (0,)}
_LOCAL_POLICIES = {"short": "isl_bounding", "busy": "prefill_load", "both": "isl_or_load"}
_LOCAL_TOKENS = 512  # uncached; reading them holds up the worker's answers for about two steps
_LOCAL_KV_SHARE = 0.5  # of a decode worker, above which it takes no prompt
_LOCAL_BUSY_SHARE = 0.1  # of prefill's step limit. Behind the queue, a worker never holds much more than _BUSY_TOKENS


@dataclass(frozen=True)
class RouterSettings:
    kv_aware: bool
    block_size: int
    migration_limit: int
    queue: str  # `shortest-first`, `in-order` or `none`
    most_waiting: int
    local_prefill: str = "never"  # or `short`, `busy` or `both`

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
            *self._conditional_disaggregation(),
        ]

    def _conditional_disaggregation(self) -> list[str]:
        if self.local_prefill not in _LOCAL_POLICIES:
            return []
        config = {
            "policy": _LOCAL_POLICIES[self.local_prefill],
            "eff_isl_threshold": _LOCAL_TOKENS,
            "eff_isl_ratio_threshold": 1.0,
            "prefill_busy_threshold": _LOCAL_BUSY_SHARE,
            "decode_busy_threshold": _LOCAL_KV_SHARE,
        }
        return ["--router-conditional-disagg", f"--router-conditional-disagg-config={json.dumps(config)}"]

    def queue_policy(self) -> str | None:
        """The text of a `--router-policy-config` file, which holds requests back while every worker is busy."""
        if not self.kv_aware or not (lengths := _QUEUE_LENGTHS.get(self.queue)):
            return None
        common = {"queue_policy": "fcfs", "prefill_busy_threshold": _BUSY_TOKENS}
        buckets = [{"min_tokens": length, "bucket": f"from{length}"} for length in lengths]
        live = [
            common
            | {
                "name": f"standard-{bucket['bucket']}",
                "policy_family": "standard",
                "cache_bucket": bucket["bucket"],
                "quantum": min(_LEAST_QUANTUM * 2 ** (len(_LENGTHS) - 1 - index), _MOST_QUANTUM),
                "request_queue_limit_per_worker": self.most_waiting,
            }
            for index, bucket in enumerate(buckets)
        ]
        batch = common | {"name": "batch", "quantum": 1}
        return json.dumps(
            {"default_policy_family": "standard", "uncached_isl_buckets": buckets, "policy_classes": [*live, batch]}
        )

    def worker_events(self, port: int) -> dict[str, Any] | None:
        """vLLM's `--kv-events-config`. Without it the router still runs, but never sees a cached prefix."""
        if not self.kv_aware:
            return None
        # vLLM binds an endpoint only if it holds a wildcard; it connects to any other.
        return {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv-events", "endpoint": f"tcp://*:{port}"}
