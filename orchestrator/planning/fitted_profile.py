"""A profile from a sample of real engine steps."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from orchestrator.errors import TrimtabError
from orchestrator.sizing.profile import Profile, Values

_POOLS = {"reading": "prefill", "decoding": "decode"}  # by the control API's names
_MIN_STEPS = 5
_SPREAD = 3  # of the longest prompts over the shortest, below which a curve through them is chance
_MAX_REQUESTS = 256  # in one step of the simulator
_POINTS = 129


def fitted_profile(timings: Mapping[str, Any]) -> Profile:
    """A step takes a fixed time, and more for each prompt token and its square, or for each request and its KV."""
    tokens, prefill_s = _columns(timings, "reading", "prefill_tokens")
    requests, kv_tokens, decoding_s = _columns(timings, "decoding", "decode_requests", "kv_tokens")
    room = int(timings.get("reading_kv_tokens") or 0), int(timings.get("decoding_kv_tokens") or 0)
    longest = max(min(room[1], 32_768), tokens.max())
    prompts, held = np.linspace(0, longest, _POINTS), np.linspace(0, max(room[1], kv_tokens.max()), _POINTS)
    contexts = np.linspace(longest / _POINTS, longest, _POINTS)
    is_curved = tokens.max() > _SPREAD * tokens.min()
    fixed, each, squared = _fit([np.ones_like(tokens), tokens, tokens**2 * is_curved], prefill_s)
    # Beyond the longest step that was seen, the engine reads a prompt in several.
    prefill_s = fixed + each * prompts + squared * prompts * np.minimum(prompts, tokens.max())
    fixed, each, per_token = _fit([np.ones_like(requests), requests, kv_tokens], decoding_s)
    step_s = fixed + each * np.clip(held[:, None] / contexts, 1, _MAX_REQUESTS) + per_token * held[:, None]
    sizes = room if all(room) else None
    rates = tuple(round(rate, 3) for rate in timings.get("accept_rates", ())) or None
    return Profile(prompts, 1000 * prefill_s, held, contexts, 1000 * step_s, sizes, timings.get("startup_s"), rates)


def what_was_seen(timings: Mapping[str, Any]) -> Iterator[str]:
    for kind, key, unit in (
        ("reading", "prefill_tokens", "prompt tokens"),
        ("decoding", "decode_requests", "requests"),
    ):
        sizes = [step[key] for step in timings[kind]]
        yield f"{len(sizes):,} {_POOLS[kind]} steps of {min(sizes):,} to {max(sizes):,} {unit}"


def _columns(timings: Mapping[str, Any], kind: str, *keys: str) -> Values:
    if len(steps := timings[kind]) < _MIN_STEPS:
        raise TrimtabError(
            f"--profile: the controller has timed {len(steps)} {_POOLS[kind]} steps of these workers, and a profile "
            f"needs {_MIN_STEPS}. Record for longer, or under more load."
        )
    return np.array([[step[key] for step in steps] for key in (*keys, "duration_s")], float)


def _fit(terms: list[Values], seconds: Values) -> Values:
    """Least squares with no negative weight. A few steps that were held up by something else are left out."""
    matrix = np.column_stack(terms)
    first = matrix @ _without_negatives(matrix, seconds, np.ones_like(seconds))
    usual = seconds < 3 * np.median(seconds / first) * first
    return _without_negatives(matrix[usual], seconds[usual], np.maximum(first[usual], np.quantile(seconds, 0.1)))


def _without_negatives(matrix: Values, seconds: Values, scales: Values) -> Values:
    rows, wanted = matrix / scales[:, None], seconds / scales
    choices = (np.array(used) for used in itertools.product((1, 0), repeat=matrix.shape[1]) if any(used))
    fits = (np.maximum(np.linalg.lstsq(rows * used, wanted)[0] * used, 0) for used in choices)
    return np.asarray(min(fits, key=lambda weights: float(np.linalg.norm(rows @ weights - wanted))))
