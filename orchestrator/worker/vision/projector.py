"""A projector: safetensors weights and a small configuration, which turn an embedding into visual tokens."""

import hashlib
import math
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

CONFIG_FILE, WEIGHTS_FILE = "projector.json", "projector.safetensors"
Array = NDArray[np.float32]
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class ProjectorConfig(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    input_shape: list[int]
    tokens_per_image: int
    layers: int = 1
    activation: Literal["gelu", "relu"] = "gelu"
    grid: tuple[int, int] | None = None  # rows and columns of tokens, for models that number them in two dimensions
    markers: bool = True  # whether each image gets the model's start and end tokens
    format: Literal[1] = 1


def read_tensors(content: bytes) -> dict[str, Array]:
    """Raises ValueError for all but safetensors of finite floats."""
    try:
        views: Any = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is not in safetensors format ({error})") from None
    tensors = {}
    for name, view in views:
        if view["dtype"] not in _DTYPES:
            raise ValueError(f"its type is {view['dtype']}, and must be one of {', '.join(_DTYPES)}")
        values = np.frombuffer(view["data"], _DTYPES[view["dtype"]]).reshape(view["shape"])
        # numpy has no bfloat16, which is the upper half of a float32.
        tensors[name] = (
            (values.astype("<u4") << 16).view("<f4") if view["dtype"] == "BF16" else values.astype(np.float32)
        )
        if not np.isfinite(tensors[name]).all():
            raise ValueError(
                f"it holds NaN or infinity, at index {np.argwhere(~np.isfinite(tensors[name]))[0].tolist()}"
            )
    return tensors


class Projector:
    def __init__(self, folder: Path, token_width: int) -> None:
        try:
            config, weights = (folder / CONFIG_FILE).read_bytes(), (folder / WEIGHTS_FILE).read_bytes()
            self.config = msgspec.json.decode(config.decode("utf-8-sig"), type=ProjectorConfig)
            self._layers = self._checked(read_tensors(weights), token_width)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"the projector in {folder} is unusable: {error}") from None
        self.digest = hashlib.sha256(config + weights).digest()

    def project(self, embeddings: Array) -> Array:
        """From [images, *input shape] to [images, tokens, token width]."""
        values = embeddings.reshape(-1, embeddings.shape[-1])
        with np.errstate(all="ignore"):  # the caller refuses what has overflowed
            for index, (weight, bias) in enumerate(self._layers):
                values = (self._activate(values) if index else values) @ weight.T + bias
        return values.reshape(len(embeddings), self.config.tokens_per_image, -1)

    def _activate(self, x: Array) -> Any:
        if self.config.activation == "relu":
            return np.maximum(x, 0)
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def _checked(self, tensors: dict[str, Array], token_width: int) -> list[tuple[Array, Array]]:
        config, layers = self.config, []
        if min(*config.input_shape, config.tokens_per_image, config.layers) < 1 or not config.input_shape:
            raise ValueError("inputShape, tokensPerImage and layers must be above 0")
        width = config.input_shape[-1]
        for index in range(config.layers):
            weight = tensors.pop(f"layers.{index}.weight", None)
            if weight is None or weight.ndim != 2 or weight.shape[1] != width:
                raise ValueError(f"layers.{index}.weight must have the shape [outputs, {width}]")
            width = len(weight)
            if (bias := tensors.pop(f"layers.{index}.bias", np.zeros(width, np.float32))).shape != (width,):
                raise ValueError(f"layers.{index}.bias must have the shape [{width}]")
            layers.append((weight, bias))
        if tensors:
            raise ValueError(f"{', '.join(tensors)} belong to none of its {config.layers} layers")
        if (made := math.prod(config.input_shape[:-1]) * width) != config.tokens_per_image * token_width:
            raise ValueError(
                f"it makes {made} values, and this model takes {config.tokens_per_image} tokens of {token_width}"
            )
        if config.grid and math.prod(config.grid) != config.tokens_per_image:
            raise ValueError("its grid does not have tokensPerImage cells")
        return layers
