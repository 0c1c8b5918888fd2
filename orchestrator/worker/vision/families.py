"""What differs between model families when an image comes as visual tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from .projector import ProjectorConfig

TokenId = Callable[[str], int]


class Family(ABC):
    unsplit: ClassVar[dict[str, Any]] = {}  # the processor's settings for one tile per image
    has_encoder = False  # whether Dynamo's encode worker can run it
    joins_images = False  # whether the model takes all images' tokens as one list, and not stacked

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @property
    @abstractmethod
    def token_width(self) -> int: ...

    @abstractmethod
    def markers(self, token_id: TokenId, *, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        """The tokens before and after one image of a content part, beyond those that the chat template writes."""

    def metadata(self, projector: ProjectorConfig) -> dict[str, list[int]]:
        """What the model needs beside `image_embeds`."""
        return {}


class SmolVlm(Family):
    unsplit: ClassVar[dict[str, Any]] = {"do_image_splitting": False}

    @property
    def token_width(self) -> int:
        return int(self._config["text_config"]["hidden_size"])

    def markers(self, token_id: TokenId, *, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        around = token_id("<fake_token_around_image>")
        return [around, token_id("<global-img>")], [around]


class QwenVl(Family):
    has_encoder = joins_images = True

    @property
    def token_width(self) -> int:
        # Qwen3-VL feeds some of its first layers a further vector each.
        depth = 1 + len(self._config["vision_config"].get("deepstack_visual_indexes") or ())
        return depth * int((self._config | self._config.get("text_config", {}))["hidden_size"])

    def markers(self, token_id: TokenId, *, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        start, end = self._config["vision_start_token_id"], self._config["vision_end_token_id"]
        return [] if is_first else [start], [] if is_last else [end]

    def metadata(self, projector: ProjectorConfig) -> dict[str, list[int]]:
        tokens, merge = projector.tokens_per_image, self._config["vision_config"].get("spatial_merge_size", 2)
        side = math.isqrt(tokens)
        rows, columns = projector.grid or ((side, side) if side * side == tokens else (1, tokens))
        return {"image_grid_thw": [1, rows * merge, columns * merge]}


_FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QwenVl),
}


def family_of(config: dict[str, Any]) -> Family | None:
    family = _FAMILIES.get(config.get("model_type", ""))
    return family(config) if family else None
