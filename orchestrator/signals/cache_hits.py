"""Where the workers that read prompts found their tokens."""

import asyncio
from collections import Counter
from collections.abc import Sequence

import aiohttp

from orchestrator.pools import Worker
from orchestrator.signals.pages import fetch
from orchestrator.worker.prometheus import total

PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
TIER_HITS = {"RAM": "lmcache_mp_lookup_hit_l1_tokens_total", "disk": "lmcache_mp_lookup_hit_l2_tokens_total"}
_MAX_ASKED = 50


async def cache_hit_shares(session: aiohttp.ClientSession, workers: Sequence[Worker]) -> dict[str, float]:
    tokens: Counter[str] = Counter()

    async def ask(worker: Worker) -> None:
        engine, cache = await asyncio.gather(fetch(session, worker.url), fetch(session, worker.cache_url))
        tokens["all"] += round(total(engine, PROMPT_TOKENS))
        tokens["engine"] += round(total(engine, PROMPT_TOKENS, source="local_cache_hit"))
        if cache:
            # LMCache also counts a hit for what the engine holds, which is then not loaded.
            loaded = total(engine, PROMPT_TOKENS, source="external_kv_transfer")
            from_disk = min(total(cache, TIER_HITS["disk"]), loaded)
            tokens.update(RAM=round(loaded - from_disk), disk=round(from_disk))

    await asyncio.gather(*map(ask, workers[:_MAX_ASKED]))
    return {tier: count / all_tokens for tier, count in tokens.items()} if (all_tokens := tokens.pop("all", 0)) else {}
