"""What the evidence says, check by check. No I/O."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from orchestrator.control.verify.evidence import CACHE, FRONTEND, Evidence
from orchestrator.pools import Role
from orchestrator.signals.cache_hits import PROMPT_TOKENS, TIER_HITS
from orchestrator.signals.pages import samples, total
from orchestrator.spec.choices import EngineKind, RouterMode

_USUAL_PROMPT = 4096
_TRANSFER_SHARE = 0.25  # of the TTFT target
_OWN_REQUESTS = 3


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    NOT_CHECKED = "not checked"


class Finding(NamedTuple):
    verdict: Verdict
    detail: str
    remedy: str = ""


_MOCK = Finding(Verdict.NOT_CHECKED, "mock workers cannot show this")
_NO_SPLIT = Finding(Verdict.NOT_CHECKED, "aggregated workers hand nothing over")


def _judged(is_fine: bool, detail: str, remedy: str) -> Finding:
    return Finding(Verdict.PASS, detail) if is_fine else Finding(Verdict.FAIL, detail, remedy)


def _is_mock(seen: Evidence) -> bool:
    return seen.model.engine.kind is EngineKind.MOCK


def _handover(seen: Evidence) -> Finding:
    if seen.model.pools.aggregated:
        return _NO_SPLIT
    remedy = "Look for NIXL errors in the decode workers' logs, and see that they can reach the prefill workers."
    if _is_mock(seen):
        served = (
            seen.grown(role, "dynamo_component_requests_total", dynamo_endpoint="generate")
            for role in (Role.PREFILL, Role.DECODE)
        )
        return _judged(all(served), "requests counted in both pools; mock workers move no real KV", remedy)
    received, computed = (
        seen.grown(Role.DECODE, PROMPT_TOKENS, source=s) for s in ("external_kv_transfer", "local_compute")
    )
    return _judged(
        received > 10 * computed, f"decode received {received:,.0f} prompt tokens and computed {computed:,.0f}", remedy
    )


def _same_answer(seen: Evidence) -> Finding:
    if _is_mock(seen):
        return _MOCK
    is_same = len(set(seen.texts)) == 1 and None not in seen.texts
    remedy = (
        "Try again, since two tokens can tie. If it stays, compare the pools' `args` and turn disk compression off."
    )
    return _judged(is_same, f"a repeated prompt got {'the same' if is_same else 'another'} answer", remedy)


def _router(seen: Evidence) -> Finding:
    if seen.model.router.mode is not RouterMode.KV:
        return Finding(Verdict.NOT_CHECKED, "routing is round-robin")
    overlap = seen.grown(FRONTEND, "dynamo_component_router_kv_hit_rate_sum")
    remedy = "The workers' KV events do not reach the frontend. Look at the network between them, and at their `args`."
    return _judged(
        overlap > 0.5, f"the router saw {'' if overlap > 0.5 else 'no '}overlap on a repeated prompt", remedy
    )


def _ram(seen: Evidence) -> Finding:
    if _is_mock(seen) or not seen.model.cache:
        return _MOCK if seen.model.cache else Finding(Verdict.NOT_CHECKED, "the spec has no cache")
    found = seen.grown(CACHE, TIER_HITS["RAM"])
    return _judged(
        found > 0, f"{found:,.0f} tokens were found again", "Look for LMCache's errors in the prefill workers' logs."
    )


def _disk(seen: Evidence) -> Finding:
    if not (seen.model.cache and seen.model.cache.disk):
        return Finding(Verdict.NOT_CHECKED, "the spec has no disk tier")
    if _is_mock(seen):
        return _MOCK
    if not seen.grown(CACHE, "lmcache_mp_l2_store_completed_objects_chunks_total"):
        return Finding(Verdict.FAIL, "nothing was stored", "See that `cache.disk.path` is writable and has room.")
    if returned := sum(total(page, TIER_HITS["disk"]) for page in seen.after[CACHE].values()):
        return Finding(Verdict.PASS, f"it stores, and has returned {returned:,.0f} tokens since the workers started")
    return Finding(
        Verdict.NOT_CHECKED, "it stores; nothing has been read back yet, and forcing that would empty the RAM tier"
    )


def _transfer(seen: Evidence) -> Finding:
    if _is_mock(seen) or seen.model.pools.aggregated:
        return _MOCK if _is_mock(seen) else _NO_SPLIT
    moved, took_s = (
        seen.grown(Role.DECODE, f"vllm:nixl_{name}_sum") for name in ("bytes_transferred", "xfer_time_seconds")
    )
    tokens = seen.grown(Role.DECODE, PROMPT_TOKENS, source="external_kv_transfer")
    if not (tokens and took_s):
        return Finding(Verdict.NOT_CHECKED, "no KV was transferred")
    prompt = min(_USUAL_PROMPT, seen.model.engine.max_model_len or _USUAL_PROMPT)
    cost_s = took_s / tokens * prompt
    detail = f"{moved / took_s / 1e9:.2g} GB/s, which adds {cost_s * 1000:,.0f} ms to the TTFT of {prompt:,} tokens"
    remedy = "KV probably goes over TCP. Give the pods RDMA devices, or use an aggregated pool."
    return _judged(cost_s <= _TRANSFER_SHARE * seen.model.targets.ttft, detail, remedy)


def _block_size(seen: Evidence) -> Finding:
    pages = (page for role in Role for page in seen.after.get(role, {}).values())
    sizes = {
        sample.labels.get("block_size", "") for page in pages for sample in samples(page, "vllm:cache_config_info")
    }
    if not sizes:
        return _MOCK
    wanted = str(seen.model.engine.block_size)
    remedy = "vLLM has chosen another size for this model. Set `engine.blockSize` to it."
    return _judged(sizes == {wanted}, f"workers use {', '.join(sorted(sizes))} tokens, and the router {wanted}", remedy)


def _targets(seen: Evidence) -> Finding:
    ttft_s, itl_s, targets = seen.cold.ttft_s or 0, seen.cold.itl_s or 0, seen.model.targets
    detail = f"TTFT {ttft_s * 1000:,.0f} ms for {seen.cold.input_tokens:,} tokens, ITL {itl_s * 1000:,.0f} ms"
    is_met = ttft_s <= targets.ttft and itl_s <= targets.itl
    if not is_met and seen.grown(FRONTEND, "dynamo_frontend_requests_started_total") > _OWN_REQUESTS:
        return Finding(Verdict.NOT_CHECKED, f"{detail}, but the deployment is not idle")
    return _judged(
        is_met, detail, "More workers will not help. Relax the targets, or give each worker more or faster GPUs."
    )


_CHECKS: dict[str, Callable[[Evidence], Finding]] = {
    "prefill to decode": _handover,
    "same answer": _same_answer,
    "KV routing": _router,
    "RAM tier": _ram,
    "disk tier": _disk,
    "transfer speed": _transfer,
    "block size": _block_size,
    "targets when idle": _targets,
}


def findings(seen: Evidence | None) -> Iterator[tuple[str, Finding]]:
    """`seen` is None for a model without a frontend."""
    error = seen.cold.error if seen else "no frontend is ready"
    yield (
        "answers",
        _judged(not error, error or "a request was answered", "Look at `status` for a pool without ready workers."),
    )
    for name, check in _CHECKS.items():
        yield name, check(seen) if seen and not error else Finding(Verdict.NOT_CHECKED, "no request was answered")
