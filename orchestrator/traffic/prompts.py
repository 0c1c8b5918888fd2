"""Text for a request: as many tokens as it asks for, and the same text for the same block id."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.client import embedding_part
from orchestrator.sources.mock_tokenizer import COMMON_WORDS
from orchestrator.traffic.pictures import image_part, picture
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request

Messages = Callable[[Request], list[dict[str, Any]]]

_ANSWER_WORDS = TRACE_BLOCK_TOKENS // 4


def _blocks(request: Request) -> list[list[str]]:
    blocks = []
    for index, start in enumerate(range(0, request.input_tokens, request.block_tokens)):
        source = random.Random(request.block_ids[index]) if index < len(request.block_ids) else random
        blocks.append(source.choices(COMMON_WORDS, k=min(request.block_tokens, request.input_tokens - start)))
    return blocks


def _message(role: str, *blocks: list[str]) -> dict[str, Any]:
    return {"role": role, "content": " ".join(map(" ".join, blocks))}


def one_message(request: Request) -> list[dict[str, Any]]:
    return [_message("user", *_blocks(request))]


def turns(request: Request) -> list[dict[str, Any]]:
    """Each block is a question and its answer, and the last answer is yet to come."""
    pairs = [
        (_message("user", block[:-_ANSWER_WORDS]), _message("assistant", block[-_ANSWER_WORDS:]))
        for block in _blocks(request)
    ]
    return [message for pair in pairs for message in pair][:-1]


def instruction_and_log(request: Request) -> list[dict[str, Any]]:
    blocks, shared = _blocks(request), len(request.block_ids)
    return [_message("system", *blocks[:shared]), _message("user", *blocks[shared:])]


def with_pictures(count: int) -> Messages:
    return _with_parts(lambda seed: [image_part(picture(seed + index)) for index in range(count)])


def with_embeddings(count: int, shape: tuple[int, ...], projector: str) -> Messages:
    def packed(seed: int) -> list[dict[str, Any]]:
        return [
            embedding_part(
                np.random.default_rng(seed).standard_normal((count, *shape), np.float32).astype(np.float16), projector
            )
        ]

    return _with_parts(packed)


def _with_parts(parts_of: Callable[[int], list[dict[str, Any]]]) -> Messages:
    """A request's one block id names its user's images, which come before text that is new each time."""

    def messages(request: Request) -> list[dict[str, Any]]:
        (question,) = one_message(request._replace(block_ids=()))
        return [
            {
                "role": "user",
                "content": [*parts_of(request.block_ids[0]), {"type": "text", "text": question["content"]}],
            }
        ]

    return messages
