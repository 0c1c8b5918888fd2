"""Timing profiles: the `.npz` files from which Dynamo's mocker and simulator take their step times."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError

Values = NDArray[np.floating[Any]]
_ARRAYS = ("prefill_isl", "prefill_ttft_ms", "decode_active_kv_tokens", "decode_context_length", "decode_itl")


def save_profile(
    path: Path, prompt_tokens: Values, prefill_ms: Values, kv_tokens: Values, context_tokens: Values, step_ms: Values
) -> None:
    """`step_ms` has a row for each of `kv_tokens` and a column for each of `context_tokens`."""
    arrays: dict[str, Any] = dict(
        zip(_ARRAYS, (prompt_tokens, prefill_ms, kv_tokens, context_tokens, step_ms), strict=True)
    )
    np.savez(path, **arrays)


def check_profile(model_name: str, path: Path | None) -> None:
    if path is None:
        return
    place = f"models.{model_name}.simulated.profile: {path}"
    try:
        with zipfile.ZipFile(path) as archive:
            missing = [name for name in _ARRAYS if f"{name}.npy" not in archive.namelist()]
    except OSError as error:
        raise InputError(f"{place}: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise InputError(f"{place} is not an .npz file") from None
    if missing:
        raise InputError(f"{place} lacks the arrays {', '.join(missing)}")
