"""Extends Dynamo's handling of media, which is private, with embeddings, limits, and errors that name the item."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from dynamo.common.constants import DisaggregationMode
from dynamo.llm.exceptions import InvalidArgument
from dynamo.vllm import handlers
from dynamo.vllm.multimodal_utils import request_processor as upstream

from orchestrator.shared.worker_api import EMBEDDING_URL_PREFIX

from .embeddings import project_part
from .prompt import PromptBuilder
from .setup import Vision

_BUILT = "trimtab_prompt"


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the image loader's errors have no common base
        raise InvalidArgument(f"{what}: {str(error)[:300]}") from None


def install(vision: Vision) -> None:
    class Media(upstream.VllmMultimodalRequestProcessor):  # type: ignore[misc]
        @cached_property
        def _builder(self) -> PromptBuilder:
            assert vision.family
            return PromptBuilder(self.engine_client.vllm_config.model_config, vision.family)

        async def prepare_input(self, request: dict[str, Any], request_id: str, context: Any, _: Any) -> Any:
            media = request.get("multi_modal_data") or {}
            urls = [item.get("Url") or "" for item in media.get("image_url", ())]
            pictures = [index for index, url in enumerate(urls) if not url.startswith(EMBEDDING_URL_PREFIX)]
            if len(pictures) > vision.max_images:
                raise InvalidArgument(
                    f"image {pictures[vision.max_images] + 1}: at most {vision.max_images} are allowed"
                )
            if len(pictures) < len(urls):
                if len(media) > 1:
                    raise InvalidArgument("embeddings mix with images and text only")
                return upstream.PreparedMultimodalInput(
                    request | {_BUILT: await self._mixed(request, urls)}, None, None
                )
            try:
                # As a decode worker, Dynamo would put stand-ins for Qwen-VL's images. vLLM makes cache keys of them,
                # and computes from them whenever it has no KV from prefill.
                prepare = upstream.VllmMultimodalRequestProcessor.prepare_input
                return await prepare(
                    self._loader_for(request), request, request_id, context, DisaggregationMode.PREFILL
                )
            except Exception:
                for index in pictures:
                    await self._picture(urls, index)
                raise

        def build_tokens_prompt(self, request: dict[str, Any], *arguments: Any) -> Any:
            return request.get(_BUILT) or super().build_tokens_prompt(request, *arguments)

        def _loader_for(self, request: dict[str, Any]) -> Any:
            """The encode pool would ignore a request's own settings for the processor."""
            if not upstream.get_mm_processor_kwargs(request):
                return self
            local = copy.copy(self)
            local.embedding_loader = None
            return local

        async def _picture(self, urls: list[str], index: int) -> Any:
            with _blaming(f"image {index + 1}"):
                return await self.image_loader.load_image(urls[index])

        async def _mixed(self, request: dict[str, Any], urls: list[str]) -> dict[str, Any]:
            """Decode workers do this too: their cache needs the same keys, and a preempted request the tokens."""
            parts, room = [], vision.max_embeddings
            for index, url in enumerate(urls):
                if not url.startswith(EMBEDDING_URL_PREFIX):
                    parts.append(await self._picture(urls, index))
                    continue
                with _blaming(f"image {index + 1}, an embedding"):
                    parts.append(await asyncio.to_thread(project_part, url, vision.projectors, room))
                room -= len(parts[-1].keys)
            with _blaming("the images"):
                return self._builder.build(request["token_ids"], parts, upstream.get_mm_processor_kwargs(request))

    handlers.VllmMultimodalRequestProcessor = Media
