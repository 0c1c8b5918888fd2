"""Timing profiles: the `.npz` files from which Dynamo's mocker and simulator take their step times."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating[Any]]


def save_profile(
    path: Path, prompt_tokens: Values, prefill_ms: Values, kv_tokens: Values, context_tokens: Values, step_ms: Values
) -> None:
    """`step_ms` has a row for each of `kv_tokens` and a column for each of `context_tokens`."""
    np.savez(
        path,
        prefill_isl=prompt_tokens,
        prefill_ttft_ms=prefill_ms,
        decode_active_kv_tokens=kv_tokens,
        decode_context_length=context_tokens,
        decode_itl=step_ms,
    )
