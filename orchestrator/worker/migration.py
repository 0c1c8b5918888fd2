"""Gives a request that moves from a dead worker the answer that it would have had, or else an error.

Dynamo's frontend resends such a request with the answer so far appended to its prompt. That is right unless the next
token depends on where the answer began, as it does with a seed or a penalty. Those requests are run again from their
prompt, and go on only if they repeat what the client has been sent.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

Request = dict[str, Any]
Chunk = dict[str, Any]
# The frontend keeps this pair of trace ids from a worker's chunks, and hands it to the next worker. It is the only
# thing that it carries over, so it is what tells the next worker where the prompt ended.
_LINK_SENT, _LINK_RECEIVED = "worker_trace_link", "migration_link"
_PER_TOKEN = ("token_ids", "log_probs", "top_logprobs")
_OF_THE_ANSWER_ALONE = ("frequency_penalty", "presence_penalty", "bad_words_token_ids", "max_thinking_tokens")


class CannotResume(RuntimeError):
    """The client gets an error, unless it has seen nothing yet and the gateway runs its request again."""


class _Origin(NamedTuple):
    """The request as its first worker had it."""

    prompt_tokens: int
    min_tokens: int
    media_digest: str

    @classmethod
    def of(cls, request: Request) -> Self:
        media = repr(sorted((request.get("multi_modal_data") or {}).items()))
        min_tokens = (request.get("stop_conditions") or {}).get("min_tokens") or 0
        return cls(len(request["token_ids"]), min_tokens, hashlib.sha256(media.encode()).hexdigest()[:32])

    @classmethod
    def from_link(cls, link: Mapping[str, str]) -> Self:
        return cls(int(link["span_id"][:8], 16), int(link["span_id"][8:], 16), link["trace_id"])

    def link(self) -> dict[str, str]:
        return {"trace_id": self.media_digest, "span_id": f"{self.prompt_tokens:08x}{self.min_tokens:08x}"}


class Attempt:
    """One worker's part in a request. `request` is what its engine should run, and `passed_on` edits the chunks."""

    def __init__(self, request: Request, request_id: str, defaults: Mapping[str, Any], context_tokens: int) -> None:
        """`defaults` are the model's own sampling settings."""
        here = _Origin.of(request)
        self._origin = _Origin.from_link(link) if (link := request.get(_LINK_RECEIVED)) else here
        if self._origin.media_digest != here.media_digest:
            raise CannotResume("The request's worker was lost, and an image has changed at its URL since.")
        tokens, prompt_tokens = request["token_ids"], self._origin.prompt_tokens
        prompt, written = tokens[:prompt_tokens], tokens[prompt_tokens:]
        sampling, limits = dict(request.get("sampling_options") or {}), dict(request.get("stop_conditions") or {})
        self._to_repeat: list[int] = []
        self._written_in_prompt, self._has_sent_link = 0, False
        if _depends_on_its_beginning(request, defaults):
            if sampling.get("seed") is None:  # or no other worker could repeat its draws
                sampling["seed"] = int.from_bytes(hashlib.sha256(request_id.encode()).digest()[:7])
            if limits.get("max_tokens") is not None:
                limits["max_tokens"] += len(written)
            limits["min_tokens"] = self._origin.min_tokens or None
            request, self._to_repeat = request | {"token_ids": prompt}, written
        elif written:
            if limits.get("max_tokens") is None and defaults.get("max_tokens"):
                limits["max_tokens"] = min(defaults["max_tokens"], context_tokens - len(prompt)) - len(written)
            self._written_in_prompt = len(written)
        self.request = request | {"sampling_options": sampling, "stop_conditions": limits}

    def passed_on(self, chunk: Chunk) -> Chunk | None:
        """None while the engine repeats what the client has."""
        if self._to_repeat and not (chunk := self._without_repeats(chunk))["token_ids"]:
            return None
        if self._written_in_prompt and (usage := chunk.get("completion_usage")) and usage["prompt_tokens"]:
            chunk["completion_usage"] = _of_the_prompt_alone(usage, self._written_in_prompt)
        if not self._has_sent_link:
            chunk, self._has_sent_link = self.with_origin(chunk), True
        return chunk

    def with_origin(self, chunk: Chunk) -> Chunk:
        """Prefill must say it too, since the frontend gives decode the link of prefill's chunk."""
        return chunk | {_LINK_SENT: self._origin.link()}

    def _without_repeats(self, chunk: Chunk) -> Chunk:
        count = min(len(chunk["token_ids"]), len(self._to_repeat))
        ends_early = chunk.get("finish_reason") and count == len(chunk["token_ids"])
        if ends_early or chunk["token_ids"][:count] != self._to_repeat[:count]:
            raise CannotResume("The request's worker was lost, and the next one did not repeat the answer so far.")
        del self._to_repeat[:count]
        return chunk | {field: chunk[field][count:] for field in _PER_TOKEN if field in chunk}


def _depends_on_its_beginning(request: Request, defaults: Mapping[str, Any]) -> bool:
    settings = dict(defaults)
    passed_through = (request.get("extra_args") or {}).get("sampling_options")
    for stated in (request.get("sampling_options"), passed_through, request.get("stop_conditions")):
        settings |= {name: value for name, value in (stated or {}).items() if value is not None}
    is_seeded = "seed" in settings and settings.get("temperature") != 0
    scores_prompt = (request.get("output_options") or {}).get("prompt_logprobs") is not None
    return is_seeded or scores_prompt or any(map(settings.get, _OF_THE_ANSWER_ALONE))


def _of_the_prompt_alone(usage: dict[str, Any], written: int) -> dict[str, Any]:
    prompt_tokens = usage["prompt_tokens"] - written
    details = dict(usage.get("prompt_tokens_details") or {})
    if details.get("cached_tokens"):
        details["cached_tokens"] = min(details["cached_tokens"], prompt_tokens)
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": usage["completion_tokens"] + written}
    return usage | counts | {"prompt_tokens_details": details or None}
