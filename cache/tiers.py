"""The sizes of one worker's tiers, and how many tokens they keep."""

import math
from dataclasses import dataclass

# LMCache starts to evict at this share of a tier. It looks once a second, and the rest absorbs that second's writes.
EVICTION_WATERMARK = 0.8
# Room on the volume, beyond the cap, for files in flight and the file system's own blocks.
DISK_HEADROOM = 1.1


@dataclass(frozen=True)
class Tiers:
    # Must equal the engine's block size: Dynamo drops LMCache's events otherwise, and the router goes blind to RAM.
    chunk_tokens: int
    ram_bytes: int
    disk_bytes: int = 0
    compress_disk: bool = False

    @property
    def storage_bytes(self) -> int:
        """What the disk tier's volume must offer."""
        return math.ceil(self.disk_bytes * DISK_HEADROOM)

    def ram_tokens(self, bytes_per_token: int) -> int:
        return self._tokens_kept(self.ram_bytes, bytes_per_token)

    def disk_tokens(self, bytes_per_token: int, value_bytes: int) -> int:
        stored = bytes_per_token / value_bytes if self.compress_disk else bytes_per_token
        return self._tokens_kept(self.disk_bytes, stored)

    def _tokens_kept(self, size_bytes: int, bytes_per_token: float) -> int:
        return int(size_bytes * EVICTION_WATERMARK / bytes_per_token / self.chunk_tokens) * self.chunk_tokens
