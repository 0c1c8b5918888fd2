"""Settings of Dynamo's router, for both of its ends: the frontend that routes and the workers that report."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RouterSettings:
    kv_aware: bool
    block_size: int
    migration_limit: int

    def frontend_arguments(self) -> list[str]:
        return [
            f"--router-mode={'kv' if self.kv_aware else 'round-robin'}",
            f"--kv-cache-block-size={self.block_size}",
            f"--migration-limit={self.migration_limit}",
        ]

    def worker_events(self, port: int) -> dict[str, Any] | None:
        """vLLM's `--kv-events-config`. Without it the router still runs, but never sees a cached prefix."""
        if not self.kv_aware:
            return None
        # vLLM binds an endpoint only if it holds a wildcard; it connects to any other.
        return {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv-events", "endpoint": f"tcp://*:{port}"}
