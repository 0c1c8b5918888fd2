"""An embedding content part, checked and projected."""

import base64
import binascii
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.shared.worker_api import EMBEDDING_URL_PREFIX

from .projector import Array, Projector, read_tensors

_LARGEST_VALUE = 6e4  # what a 16-bit float holds


@dataclass(frozen=True)
class Projected:
    projector: Projector
    tokens: Array  # [images, tokens, width]
    keys: list[str]  # one per image, under which its KV is cached


def project_part(url: str, projectors: Mapping[str, Projector], room: int) -> Projected:
    """Raises ValueError with a message for the client. `room` is how many embeddings the request may still have."""
    try:
        tensors = read_tensors(base64.b64decode(url[len(EMBEDDING_URL_PREFIX) :], validate=True))
    except binascii.Error:
        raise ValueError("its base64 is broken") from None
    if len(tensors) != 1:
        raise ValueError(f"it must hold one tensor, and holds {len(tensors)}")
    ((name, embeddings),) = tensors.items()
    if name not in projectors and len(projectors) != 1:
        raise ValueError(
            f"its tensor must be named after a projector; this model has {', '.join(projectors) or 'none'}"
        )
    projector = projectors.get(name) or next(iter(projectors.values()))
    given, shape = list(embeddings.shape), projector.config.input_shape
    if shape not in (given, given[1:]) or not embeddings.size:
        raise ValueError(f"its shape is {given}, and must be {shape}, or {['N', *shape]} for a batch")
    embeddings = embeddings.reshape(-1, *shape)
    if len(embeddings) > room:
        raise ValueError(f"it has {len(embeddings):,} embeddings, and the request has room for {room:,}")
    tokens = projector.project(embeddings)
    if not np.abs(tokens).max() < _LARGEST_VALUE:
        raise ValueError("its values are too large for the model")
    return Projected(
        projector, tokens, [hashlib.sha256(projector.digest + one.tobytes()).hexdigest() for one in embeddings]
    )
