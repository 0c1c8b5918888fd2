"""The tier that all workers share: how it is spread over Valkey servers, and their flags."""

import math

MEASURED_GB_PER_S = 2.5  # of loads from one Valkey, by `benchmarks.shared_cache speed`
_GIB = 2**30
_MAX_SHARD_BYTES = 64 * _GIB  # so that a shard fits on an ordinary node
# One Valkey copies values on one thread, so a fast tier needs several, even where one could hold it all.
_SHARDS_FOR_SPEED, _MIN_SHARD_BYTES = 8, 4 * _GIB


def shard_count(size_bytes: int) -> int:
    for_speed = min(size_bytes // _MIN_SHARD_BYTES, _SHARDS_FOR_SPEED)
    return max(math.ceil(size_bytes / _MAX_SHARD_BYTES), for_speed)


def server_memory(shard_bytes: int) -> int:
    """With room for fragmentation, and for the values that are on their way in and out."""
    return shard_bytes + shard_bytes // 5 + _GIB // 2


def valkey_arguments(shard_bytes: int) -> list[str]:
    """It is only a cache: nothing goes to disk, and the least recently used KV makes room."""
    return ["--maxmemory", str(shard_bytes), "--maxmemory-policy", "allkeys-lru", "--save", "", "--appendonly", "no"]
