"""Wraps Dynamo's request handlers, which are private: they say why they refuse, and spend no work in vain."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from dynamo.llm.exceptions import InvalidArgument
from dynamo.vllm import capacity, handlers
from vllm.exceptions import VLLMClientError
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from .abandoned import ROUTE, Abandoned
from .handoff.leases import CHOICES, EXPIRY, renew
from .refusals import refusal, unsupported_part

Generate = Callable[..., Any]  # from a handler and a request to an asynchronous generator of chunks


def install() -> None:
    prefill, decode = handlers.PrefillWorkerHandler, handlers.DecodeWorkerHandler  # the second is also aggregated
    prefill._generate_token_mode = _with_refusals(_with_one_choice(prefill._generate_token_mode))
    _skip_abandoned(prefill)
    decode._generate_token_mode = _with_lease(_with_refusals(decode._generate_token_mode))
    # The frontend's own words for a request that is too long are "Invalid request", so it is told to pass it on.
    publish, passing = capacity.publish_token_budget, {"reject_prompt_overflow": False, "reject_total_overflow": False}
    capacity.publish_token_budget = lambda card, budget: publish(card, replace(budget, **passing))


def _skip_abandoned(prefill: Any) -> None:
    abandoned, initialize, generate = Abandoned(), prefill.__init__, prefill.generate

    def listening(handler: Any, *arguments: Any, **options: Any) -> None:
        initialize(handler, *arguments, **options)
        handler.runtime.register_engine_route(ROUTE, abandoned.add)

    async def skipping(handler: Any, request: dict[str, Any], context: Any) -> AsyncIterator[Any]:
        if context.id() in abandoned:
            raise InvalidArgument("The client has left.")
        async with aclosing(generate(handler, request, context)) as chunks:
            async for chunk in chunks:
                yield chunk

    prefill.__init__, prefill.generate = listening, skipping


def _with_refusals(generate: Generate) -> Generate:
    """The frontend shows clients the message of an `InvalidArgument`, and of no other error."""

    async def refusing(handler: Any, request: dict[str, Any], *arguments: Any) -> AsyncIterator[Any]:
        asks = handlers._nvext_extra_field_requested(request, "prompt_logprobs")
        if cause := refusal(request, handler.model_max_len, asks_for_prompt_logprobs=asks):
            raise InvalidArgument(cause)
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
