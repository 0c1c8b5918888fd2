"""The classes of the router's queue, which take turns by deficit round robin: by priority, lane and prompt length."""

from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

# Prompts queue in order of arrival with those of like length, and the classes take turns. Each is √2 times as long as
# the one before and gets half its tokens a turn, so short prompts go first and yet none starves, as under `wspt`.
LENGTHS = (0, *(round(256 * 2 ** (step / 2)) for step in range(15)))
_LEAST_QUANTUM = 4  # tokens of the longest live prompts that leave the queue for each one of a batch
_MOST_QUANTUM = 2048  # a class with more would keep its turn while shorter prompts wait
# A worker is sent prompts until it has more than this many tokens left to read. Fewer leave its steps too small to
# fill a GPU, which costs throughput when prompts are short; more take the choice of the next prompt from the queue.
# In tokens, because `prefill_busy_threshold_frac` is a share of the engine's step limit, which differs by GPU.
_BUSY_TOKENS = 1280
# A batch's own router is the first to hear that its row has been read, and would send the next before any live prompt
# could go. So live prompts are sent while such a row is still being read, and the batch then waits for them.
_BATCH_ROW_TOKENS = 9000
# Dynamo reads its classes only at its start, so clients cannot have one each. The heaviest of each priority get a lane
# to themselves, and all others share lane 0, which weighs as much as the rest together.
OWN_LANES = 4
SHARED_CLASS = "standard"
# High priority wins a free worker by its quantum, and passes a flood of short prompts by a later threshold.
_HIGH_FACTOR, _HIGH_MOST_QUANTUM, _HIGH_BUSY_TOKENS = 256, 32_768, 4096
LOW_WAITING_SHARE = 8  # of the limit, so that low priority is shed first


def class_of(priority: str, lane: int) -> str:
    """What a request's `x-dynamo-meta-policy-class` header names."""
    return SHARED_CLASS if (priority, lane) == ("normal", 0) else f"{priority}{lane}"


def policy(
    lengths: tuple[int, ...], most_waiting: int, priorities: Collection[str], *, beside_batch: bool
) -> dict[str, Any]:
    """Each class adds to the frontend's metrics, so only the `priorities` that clients have get any."""
    buckets = [{"min_tokens": length, "bucket": f"from{length}"} for length in lengths]
    quanta = {f"from{length}": _LEAST_QUANTUM * 2 ** (len(LENGTHS) - 1 - index) for index, length in enumerate(lengths)}
    high_quanta = {bucket: _HIGH_FACTOR * quantum for bucket, quantum in quanta.items()}
    classes = []
    for priority, lane in sorted({("normal", 0), *product(priorities, range(1 + OWN_LANES))}):
        name, divisor = class_of(priority, lane), OWN_LANES if lane else 1
        if priority == "low":
            classes.append(_class(name, 1, max(most_waiting // LOW_WAITING_SHARE, 1)))
        elif priority == "high":
            family = _family(name, high_quanta, _HIGH_MOST_QUANTUM, divisor, most_waiting)
            classes += [entry | {"prefill_busy_threshold": _HIGH_BUSY_TOKENS} for entry in family]
        else:
            classes += _family(name, quanta, _MOST_QUANTUM, divisor, most_waiting)
    for entry in classes if beside_batch else ():
        entry["prefill_busy_threshold"] += _BATCH_ROW_TOKENS
    classes.append(_class("batch", 1, None))
    return {"default_policy_family": SHARED_CLASS, "uncached_isl_buckets": buckets, "policy_classes": classes}


def _family(name: str, quanta: dict[str, int], most: int, divisor: int, most_waiting: int) -> Iterator[dict[str, Any]]:
    for bucket, quantum in quanta.items():
        entry = _class(f"{name}-{bucket}", min(quantum, most) // divisor, most_waiting)
        yield entry | {"policy_family": name, "cache_bucket": bucket}


def _class(name: str, quantum: int, most_waiting: int | None) -> dict[str, Any]:
    limit = {"request_queue_limit_per_worker": most_waiting} if most_waiting else {}
    return {"name": name, "quantum": quantum, "queue_policy": "fcfs", "prefill_busy_threshold": _BUSY_TOKENS, **limit}
