"""Text for a request: as many tokens as it asks for, and the same text for the same block id."""

import random

from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request

# Each is one token, with its leading space, in the common tokenizers.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be at by this had not are but from or have an they which one you "
    "were all we when there can more if out so up what about into than them only other new some time these two may "
    "then do first any like now my such our over"
).split()


def prompt_text(request: Request) -> str:
    blocks = []
    for index, start in enumerate(range(0, request.input_tokens, TRACE_BLOCK_TOKENS)):
        source = random.Random(request.block_ids[index]) if index < len(request.block_ids) else random
        blocks.append(" ".join(source.choices(_WORDS, k=min(TRACE_BLOCK_TOKENS, request.input_tokens - start))))
    return " ".join(blocks)
