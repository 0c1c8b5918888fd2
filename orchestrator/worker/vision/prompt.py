"""Builds vLLM's engine input for a prompt in which images and projected embeddings mix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from .embeddings import Projected
from .families import Family


@dataclass(frozen=True)
class _Item:
    tokens: list[int]
    features: Any
    key: str
    is_embed: Any = None
    before: Sequence[int] = ()
    after: Sequence[int] = ()


class PromptBuilder:
    def __init__(self, model_config: Any, family: Family) -> None:
        self._config, self._family = model_config, family
        self._processor = MULTIMODAL_REGISTRY.create_processor(model_config)
        self._token_id = self._processor.info.get_tokenizer().convert_tokens_to_ids
        self._placeholder = model_config.hf_config.image_token_id

    def build(self, token_ids: list[int], parts: Sequence[Any], processor_settings: Any) -> dict[str, Any]:
        """`parts` are pictures and projected embeddings, in the order of the prompt's placeholders."""
        if (placeholders := token_ids.count(self._placeholder)) != len(parts):
            raise ValueError(f"the prompt has {placeholders} image placeholders for {len(parts)} items")
        expanded: list[int] = []
        items, ranges, remaining = [], [], iter(parts)
        for token in token_ids:
            if token != self._placeholder:
                expanded.append(token)
                continue
            part = next(remaining)
            for item in (
                self._projected(part) if isinstance(part, Projected) else [self._picture(part, processor_settings)]
            ):
                expanded += item.before
                ranges.append(PlaceholderRange(len(expanded), len(item.tokens), item.is_embed))
                expanded += [*item.tokens, *item.after]
                items.append(item)
        if len(expanded) >= (longest := self._config.max_model_len):
            raise ValueError(
                f"with its images the prompt has {len(expanded):,} tokens, and the model takes {longest:,}"
            )
        return {
            "type": "multimodal",
            "prompt_token_ids": expanded,
            "mm_kwargs": {"image": [item.features for item in items]},
            "mm_hashes": {"image": [item.key for item in items]},
            "mm_placeholders": {"image": ranges},
        }

    def _picture(self, picture: Any, settings: Any) -> _Item:
        data = self._processor.info.parse_mm_data({"image": [picture]})
        alone = self._processor([self._placeholder], data, hf_processor_mm_kwargs=settings)
        features, key, place = (alone[part]["image"][0] for part in ("mm_kwargs", "mm_hashes", "mm_placeholders"))
        return _Item(
            alone["prompt_token_ids"][place.offset : place.offset + place.length], features, key, place.is_embed
        )

    def _projected(self, part: Projected) -> Iterator[_Item]:
        config = part.projector.config
        shared = {
            name: MultiModalFieldElem(torch.tensor(values), MultiModalBatchedField(keep_on_cpu=True))
            for name, values in self._family.metadata(config).items()
        }
        field = (
            MultiModalFlatField(slices=[slice(0, config.tokens_per_image)])
            if self._family.joins_images
            else MultiModalBatchedField()
        )
        for index, (tokens, key) in enumerate(
            zip(torch.from_numpy(part.tokens).to(self._config.dtype), part.keys, strict=True)
        ):
            ends = {"is_first": index == 0, "is_last": index == len(part.keys) - 1}
            before, after = self._family.markers(self._token_id, **ends) if config.markers else ([], [])
            features = MultiModalKwargsItem({"image_embeds": MultiModalFieldElem(tokens, field), **shared})
            yield _Item([self._placeholder] * len(tokens), features, key, None, before, after)
