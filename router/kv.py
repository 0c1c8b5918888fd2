"""Settings of Dynamo's router, for both of its ends: the frontend that routes and the workers that report."""

import json
from dataclasses import dataclass
from typing import Any

from router import queue

_SESSION_TTL_S = 600
# Left alone, the router balances decode by its prompts, and piles long answers onto the workers that have short ones.
_EXPECTED_ANSWER_TOKENS = 2048
_QUEUE_LENGTHS = {"shortest-first": queue.LENGTHS, "in-order": (0,)}
_LOCAL_POLICIES = {"short": "isl_bounding", "busy": "prefill_load", "both": "isl_or_load"}
_LOCAL_TOKENS = 512  # uncached; reading them holds up the worker's answers for about two steps
_LOCAL_KV_SHARE = 0.5  # of a decode worker, above which it takes no prompt
_LOCAL_BUSY_SHARE = 0.1  # of prefill's step limit. Behind the queue, a worker rarely holds more than one prompt


@dataclass(frozen=True)
class RouterSettings:
    kv_aware: bool
    block_size: int
    migration_limit: int
    queue: str  # `shortest-first`, `in-order` or `none`
    most_waiting: int
    local_prefill: str = "never"  # or `short`, `busy` or `both`
    priorities: frozenset[str] = frozenset()  # of the clients whose class a gateway names
    beside_batch: bool = False  # which has a router of its own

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
            *([f"--router-decode-active-request-weight={self.request_weight}"] if self.kv_aware else []),
            *self._conditional_disaggregation(),
        ]

    @property
    def request_weight(self) -> float:
        """The blocks that a running request counts for on its decode worker, beyond those of its prompt."""
        return _EXPECTED_ANSWER_TOKENS / self.block_size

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

    @property
    def queue_lengths(self) -> tuple[int, ...]:
        """Where the classes of its queue begin, in uncached prompt tokens. There are none without a queue."""
        return _QUEUE_LENGTHS.get(self.queue, ()) if self.kv_aware else ()

    def queue_policy(self) -> str | None:
        """The text of a `--router-policy-config` file, which holds requests back while every worker is busy."""
        if not (lengths := self.queue_lengths):
            return None
        return json.dumps(
            queue.policy(lengths, self.most_waiting, self.priorities, beside_batch=self.beside_batch),
            separators=(",", ":"),
        )

    def worker_events(self, port: int, sockets: str = "@") -> dict[str, Any] | None:
        """vLLM's `--kv-events-config`. Without it the router still runs, but never sees a cached prefix.

        The events hold the prompts' tokens, so they take a Unix socket, whose name is `sockets` and the unused `port`.
        """
        if not self.kv_aware:
            return None
        endpoint = f"ipc://{sockets}inproc-events:{port}"  # vLLM gives each rank its own only for that word
        return {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv-events", "endpoint": endpoint}
