"""Wraps Dynamo's request handlers, which are private: they answer rightly, say why they refuse, and waste no work."""

import asyncio
import string
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from dynamo.llm.exceptions import InvalidArgument
from dynamo.vllm import capacity, handlers
from vllm.exceptions import VLLMClientError
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from orchestrator.shared.worker_api import ABANDON_ROUTE

from .abandoned import Abandoned
from .chat_template import has_lost_tools
from .handoff.leases import CHOICES, EXPIRY, renew
from .migration import Attempt
from .refusals import NO_PLACE_FOR_TOOLS, refusal, unsupported_part
from .token_bytes import name_partial_tokens
from .vision.media import FETCHED, by_content, fetch_media

Generate = Callable[..., Any]  # from a handler and a request to an asynchronous generator of chunks
_QUEUE_CLASS = "policy-class"  # as the gateway set it, such as `high2`
_PRIORITIES = {"high": 1, "low": -1, "batch": -2}


def install() -> None:
    prefill, decode = handlers.PrefillWorkerHandler, handlers.DecodeWorkerHandler  # the second is also aggregated
    # Each list is in the order in which a request passes them.
    _wrap(prefill, [_with_priority, _with_media, _with_resumption, _with_refusals, _with_one_choice])
    _wrap(decode, [_with_priority, _with_lease, _with_media, _with_resumption, _with_refusals, _with_token_bytes])
    _skip_abandoned(prefill)
    # The frontend's own words for a request that is too long are "Invalid request", so it is told to pass it on.
    publish, passing = capacity.publish_token_budget, {"reject_prompt_overflow": False, "reject_total_overflow": False}
    capacity.publish_token_budget = lambda card, budget: publish(card, replace(budget, **passing))


def _wrap(handler: Any, wrappers: Sequence[Callable[[Generate], Generate]]) -> None:
    for wrapper in reversed(wrappers):
        handler._generate_token_mode = wrapper(handler._generate_token_mode)


def _skip_abandoned(prefill: Any) -> None:
    abandoned, initialize, generate = Abandoned(), prefill.__init__, prefill.generate

    def listening(handler: Any, *arguments: Any, **options: Any) -> None:
        initialize(handler, *arguments, **options)
        handler.runtime.register_engine_route(ABANDON_ROUTE, abandoned.add)

    async def skipping(handler: Any, request: dict[str, Any], context: Any) -> AsyncIterator[Any]:
        if context.id() in abandoned:
            raise InvalidArgument("The client has left.")
        async with aclosing(generate(handler, request, context)) as chunks:
            async for chunk in chunks:
                yield chunk

    prefill.__init__, prefill.generate = listening, skipping


def _with_priority(generate: Generate) -> Generate:
    """The engine then starts the higher one first, and preempts the lower when KV runs out."""

    def ranking(handler: Any, request: dict[str, Any], context: Any, *arguments: Any) -> Any:
        queue_class = context.metadata.get(_QUEUE_CLASS) or ""
        routing = (request.get("routing") or {}) | {"priority": _PRIORITIES.get(queue_class.rstrip(string.digits), 0)}
        return generate(handler, request | {"routing": routing}, context, *arguments)

    return ranking


def _with_media(generate: Generate) -> Generate:
    async def fetching(handler: Any, request: dict[str, Any], *arguments: Any) -> AsyncIterator[Any]:
        fetched = {}
        if request.get("multi_modal_data"):
            limits = handler.engine_client.vllm_config.model_config.get_multimodal_config()
            fetched = await fetch_media(request, limits.get_limit_per_prompt)
            request = by_content(request, fetched)
        async with aclosing(generate(handler, request, *arguments)) as chunks:
            async for chunk in chunks:
                if fetched and chunk.get("disaggregated_params"):
                    chunk["disaggregated_params"][FETCHED] = fetched
                yield chunk

    return fetching


def _with_resumption(generate: Generate) -> Generate:
    async def resuming(handler: Any, request: dict[str, Any], context: Any, request_id: str) -> AsyncIterator[Any]:
        attempt = Attempt(request, request_id, handler.default_sampling_params, handler.model_max_len)
        is_prefill = isinstance(handler, handlers.PrefillWorkerHandler)  # whose token no client is sent
        async with aclosing(generate(handler, attempt.request, context, request_id)) as chunks:
            async for chunk in chunks:
                if is_prefill:
                    yield attempt.with_origin(chunk)
                elif chunk := attempt.passed_on(chunk):
                    yield chunk

    return resuming


def _with_token_bytes(generate: Generate) -> Generate:
    async def naming(handler: Any, *arguments: Any) -> AsyncIterator[Any]:
        async with aclosing(generate(handler, *arguments)) as chunks:
            async for chunk in chunks:
                name_partial_tokens(chunk, lambda id_: handler.engine_client.tokenizer.convert_ids_to_tokens([id_])[0])
                yield chunk

    return naming


def _with_refusals(generate: Generate) -> Generate:
    """The frontend shows clients the message of an `InvalidArgument`, and of no other error."""

    async def refusing(handler: Any, request: dict[str, Any], *arguments: Any) -> AsyncIterator[Any]:
        asks = handlers._nvext_extra_field_requested(request, "prompt_logprobs")
        if cause := refusal(request, handler.model_max_len, asks_for_prompt_logprobs=asks):
            raise InvalidArgument(cause)
        if (tokenizer := handler.engine_client.tokenizer) and has_lost_tools(request["token_ids"], tokenizer.decode):
            raise InvalidArgument(NO_PLACE_FOR_TOOLS)
        try:
            async with aclosing(generate(handler, request, *arguments)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except VLLMClientError as error:
            raise InvalidArgument(f"{error}{_schema_hint(request)}") from None

    return refusing


def _schema_hint(request: dict[str, Any]) -> str:
    schema = ((request.get("sampling_options") or {}).get("guided_decoding") or {}).get("json") or {}
    if not has_xgrammar_unsupported_json_features(schema):
        return ""
    return f" This part cannot be enforced: {unsupported_part(schema, has_xgrammar_unsupported_json_features)}"


def _with_one_choice(generate: Generate) -> Generate:
    """Left alone, prefill leases blocks for each choice, and decode hears of one lease."""

    def once(handler: Any, request: dict[str, Any], *arguments: Any) -> Any:
        sampling = (request.get("sampling_options") or {}) | {"n": 1}
        return generate(handler, request | {"sampling_options": sampling}, *arguments)

    return once


def _with_lease(generate: Generate) -> Generate:
    async def leasing(handler: Any, request: dict[str, Any], *arguments: Any) -> AsyncIterator[Any]:
        handoff = (request.get("prefill_result") or {}).get("disaggregated_params") or {}
        if ticket := handoff.get("kv_transfer_params"):
            ticket |= {EXPIRY: 0.0, CHOICES: (request.get("sampling_options") or {}).get("n") or 1}
            await asyncio.to_thread(renew, [ticket])  # here, so that the engine need not wait a step for it
        try:
            async with aclosing(generate(handler, request, *arguments)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except InvalidArgument:  # after any other error, the engine may still be reading
            if ticket:
                await asyncio.to_thread(renew, [ticket], 0)
            raise

    return leasing
