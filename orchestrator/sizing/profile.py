"""Timing profiles: the `.npz` files from which Dynamo's mocker and simulator take their step times."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError

Values = NDArray[np.floating[Any]]
_ARRAYS = ("prefill_isl", "prefill_ttft_ms", "decode_active_kv_tokens", "decode_context_length", "decode_itl")
# Dynamo passes over these.
_KV_TOKENS, _STARTUP, _ACCEPT_RATES = "trimtab_kv_tokens", "trimtab_startup_s", "trimtab_accept_rates"


@dataclass(frozen=True)
class Profile:
    """The simulator takes each axis to be evenly spaced."""

    prompt_tokens: Values
    prefill_ms: Values
    held_tokens: Values
    context_tokens: Values
    step_ms: Values  # a row for each of `held_tokens`, and a column for each of `context_tokens`
    kv_tokens: tuple[int, int] | None = None  # of one rank that reads prompts, and of one that decodes
    startup_s: float | None = None
    accept_rates: tuple[float, ...] | None = None  # of speculation, as `simulated.acceptRates` has them

    def save(self, path: Path) -> None:
        """At once, so that nobody reads a part of it."""
        timings = (self.prompt_tokens, self.prefill_ms, self.held_tokens, self.context_tokens, self.step_ms)
        arrays: dict[str, Any] = dict(zip(_ARRAYS, timings, strict=True))
        for name, value in (
            (_KV_TOKENS, self.kv_tokens),
            (_STARTUP, self.startup_s),
            (_ACCEPT_RATES, self.accept_rates),
        ):
            arrays |= {} if value is None else {name: np.array(value, float)}
        with (draft := path.with_name(f".{os.getpid()}-{path.name}")).open("wb") as file:
            np.savez(file, **arrays)
        draft.replace(path)


def read_profile(path: Path, key: str = "simulated.profile") -> Profile:
    place = f"{key}: {path}"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if missing := [name for name in _ARRAYS if name not in arrays]:
                raise InputError(f"{place} lacks the arrays {', '.join(missing)}")
            prompts, prefill_ms, held, contexts, step_ms = (arrays[name].astype(float) for name in _ARRAYS)
            prefill_tokens, decode_tokens = map(int, arrays.get(_KV_TOKENS, (0, 0)))
            startup_s = float(arrays[_STARTUP]) if _STARTUP in arrays else None
            accept_rates = tuple(map(float, arrays.get(_ACCEPT_RATES, ())))
    except OSError as error:
        raise InputError(f"{place}: {error.strerror}") from None
    except (zipfile.BadZipFile, ValueError, TypeError):
        raise InputError(f"{place} is not an .npz file of numbers") from None
    if prompts.shape != prefill_ms.shape or step_ms.size != held.size * contexts.size:
        raise InputError(f"{place} has tables that do not match their axes")
    step_ms = step_ms.reshape(held.size, contexts.size)
    return Profile(
        prompts,
        prefill_ms,
        held,
        contexts,
        step_ms,
        (prefill_tokens, decode_tokens) if decode_tokens else None,
        startup_s,
        accept_rates or None,
    )
