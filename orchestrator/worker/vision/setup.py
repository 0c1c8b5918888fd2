"""Recognises a vision model from its configuration, which only the worker is sure to have."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.sources.resolve import fetch

from .families import Family, family_of
from .projector import Projector


@dataclass(frozen=True)
class Vision:
    arguments: list[str]  # for vLLM
    family: Family | None
    projectors: dict[str, Projector]
    max_images: int
    max_embeddings: int


def vision_of(model: Path, settings: dict[str, Any]) -> Vision | None:
    config = json.loads((model / "config.json").read_bytes())
    family, sources = family_of(config), settings["projectors"]
    if sources and not family:
        raise ValueError("vision.projectors needs a model of the SmolVLM or Qwen-VL family")
    if settings["has_encode_pool"] and not (family and family.has_encoder):
        raise ValueError("an encode pool needs a model of the Qwen-VL family")
    if "vision_config" not in config:
        return None
    arguments = ["--enable-multimodal", f"--limit-mm-per-prompt={json.dumps({'image': settings['max_images']})}"]
    if settings["is_small"]:
        arguments.append("--skip-mm-profiling")
    if family and family.unsplit and not settings["splits_images"]:
        arguments.append(f"--mm-processor-kwargs={json.dumps(family.unsplit)}")
    if sources or settings["has_encode_pool"]:
        arguments.append("--enable-mm-embeds")
    if sources:  # that cache is mirrored in two processes, and projected items reach only one of them
        arguments.append("--mm-processor-cache-gb=0")
    projectors = {name: Projector(fetch(source), family.token_width) for name, source in sources.items() if family}
    return Vision(arguments, family, projectors, settings["max_images"], settings["max_embeddings"])
