"""vLLM's KV cache as whole blocks, and the proof that a cache tier copies them rightly.

vLLM gives each layer a view of [pages, heads, tokens, values]. A page is a whole block, unless the attention backend
has a fixed page size. Then block `b` is the `b`-th run of pages, while requests and cache tiers still count in blocks.
"""

from collections.abc import Callable, Sequence

import torch

BlockIds = list[list[int]]  # for each of vLLM's groups of layers


def whole_blocks(pages: torch.Tensor, blocks: int) -> torch.Tensor:
    """A view of the same memory with one page for each block. Tokens may be out of order in it, as a copy allows."""
    pages_per_block = len(pages) // blocks
    _, heads, tokens, values = pages.shape
    page_stride, head_stride, token_stride, value_stride = pages.stride()
    if head_stride > token_stride:  # each head's tokens lie together, and it now has more of them
        head_stride *= pages_per_block
    shape = (blocks, heads, tokens * pages_per_block, values)
    return pages.as_strided(shape, (page_stride * pages_per_block, head_stride, token_stride, value_stride))


@torch.inference_mode()  # type: ignore[untyped-decorator]
def check_round_trip(
    groups: Sequence[Sequence[torch.Tensor]],
    blocks: int,
    blocks_per_chunk: int,
    store: Callable[[BlockIds], None],
    load: Callable[[BlockIds], None],
) -> None:
    """Stores a chunk of random bytes and loads it elsewhere. The cache must not be in use, and is left zero."""
    # Groups lie over each other in memory, so each takes blocks of its own. The last ones have the largest offsets.
    runs = [slice(end - blocks_per_chunk, end) for end in range(blocks, 0, -blocks_per_chunk)[: 2 * len(groups)]]
    sources, targets = runs[::2], runs[1::2]
    layers = [
        (pages.view(torch.uint8).unflatten(0, (blocks, -1)), source, target)
        for group, source, target in zip(groups, sources, targets, strict=True)
        for pages in group
    ]
    for layer, *_ in layers:
        layer.zero_()
    randomness = torch.Generator(layers[0][0].device)  # not the engine's own, which its seed must govern alone
    for layer, source, _ in layers:
        layer[source].random_(1, 256, generator=randomness)
    stored = [layer[source].clone() for layer, source, _ in layers]
    store([list(range(blocks)[source]) for source in sources])
    for layer, source, _ in layers:
        layer[source].zero_()
    load([list(range(blocks)[target]) for target in targets])
    is_same = all(torch.equal(layer[target], it) for (layer, _, target), it in zip(layers, stored, strict=True))
    for layer, _, target in layers:
        layer[target].zero_()
    has_spilled = any(layer.amax() for layer, *_ in layers)
    if has_spilled or not is_same:
        first = groups[0][0]
        fault = "writes into other blocks" if has_spilled else "gives back other bytes than it was given"
        layout = f"{blocks} blocks in pages of shape {list(first.shape)} and strides {list(first.stride())}"
        raise RuntimeError(
            f"the cache tier {fault}, so a hit would give wrong answers. The KV is {layout}. "
            "Remove `cache`, or try another --attention-backend in engine.args"
        )
