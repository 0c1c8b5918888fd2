"""For clients of a vision model: content parts with embeddings, and the header that keeps their KV in reach."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from orchestrator.shared.worker_api import EMBEDDING_URL_PREFIX

SESSION_HEADER = "x-dynamo-session-id"


def embedding_part(embeddings: ArrayLike, projector: str = "default") -> dict[str, Any]:
    """One embedding, or a batch with one more dimension in front. float16 is kept, and all else sent as float32."""
    values = np.asarray(embeddings)
    values = np.ascontiguousarray(values, np.float16 if values.dtype == np.float16 else np.float32)
    content = base64.b64encode(safetensors.numpy.save({projector: values})).decode()
    return {"type": "image_url", "image_url": {"url": EMBEDDING_URL_PREFIX + content}}


def session_headers(messages: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Sends requests that begin with the same image or embedding part to the worker that holds its KV."""
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    first = next((part["image_url"]["url"] for part in parts if part["type"] == "image_url"), None)
    return {SESSION_HEADER: hashlib.sha256(first.encode()).hexdigest()[:32]} if first else {}
