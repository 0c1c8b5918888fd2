"""What a trace's hash ids say of the prefixes that its prompts share."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request
from orchestrator.traffic.text_lines import BadLine
from orchestrator.traffic.trace_jsonl import JsonRow

_SIZES = [1 << power for power in range(14)]
_NEARLY_ALL = 0.95


def block_size_of(rows: Sequence[JsonRow]) -> int:
    """The tokens behind each id: as the rows state it, or as their lengths show it."""
    if stated := Counter(row.block_size for row in rows if row.block_size and row.hash_ids):
        return stated.most_common(1)[0][0]
    if not (pairs := [(row.input_length, len(row.hash_ids)) for row in rows if row.hash_ids]):
        return TRACE_BLOCK_TOKENS
    tokens, ids = np.array(pairs).T
    fitting = [size for size in _SIZES if np.mean(abs(ids - tokens / size) < 1) >= _NEARLY_ALL]
    # Fewer ids than blocks may also name only the shared beginning, unless they follow the prompts' lengths.
    if len(fitting) == 1 and (fitting[0] < TRACE_BLOCK_TOKENS or len(set(ids)) > 2):
        return fitting[0]
    if np.mean(ids - tokens / TRACE_BLOCK_TOKENS < 2) >= _NEARLY_ALL:
        return TRACE_BLOCK_TOKENS
    each = f"about {tokens.sum() / ids.sum():.3g} prompt tokens, where Mooncake has {TRACE_BLOCK_TOKENS}"
    raise BadLine(None, f"there is one of its hash_ids for {each}; give their size as --hash-block-size")


def shared_tokens(requests: Iterable[Request]) -> list[int]:
    """Of each prompt, those with which an earlier one began too: what a cache without a limit would have."""
    prefixes: set[int] = set()
    counts = []
    for request in requests:
        known, prefix, ids = len(prefixes), 0, request.block_ids[: request.blocks]
        prefixes.update([prefix := hash((prefix, block)) for block in ids])
        counts.append(min((len(ids) - len(prefixes) + known) * request.block_tokens, request.input_tokens))
    return counts
