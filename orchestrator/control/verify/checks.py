"""What the evidence says, check by check. No I/O."""

import math
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from orchestrator.control.verify.evidence import CACHE, FRONTEND, Answer, Evidence
from orchestrator.pools import Role
from orchestrator.shared.prometheus import PROMPT_TOKENS, samples
from orchestrator.shared.worker_api import SHARED_CACHE_CHUNKS
from orchestrator.signals.worker_metrics import FAILED_READS, READS, TIER_HITS, shared_cache_faults
from orchestrator.spec.choices import Compression, EngineKind, RouterMode

_USUAL_PROMPT = 4096
_TRANSFER_SHARE = 0.25  # of the TTFT target
_TIE = 0.25  # in log-probability; 16-bit sums depend on what was cached, and can turn so close a choice


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    NOT_CHECKED = "not checked"


class Finding(NamedTuple):
    verdict: Verdict
    detail: str
    remedy: str = ""


_MOCK = Finding(Verdict.NOT_CHECKED, "mock workers cannot show this")
_AGGREGATED = Finding(Verdict.NOT_CHECKED, "aggregated workers hand nothing over")


def _judged(is_fine: bool, detail: str, remedy: str) -> Finding:
    return Finding(Verdict.PASS, detail) if is_fine else Finding(Verdict.FAIL, detail, remedy)


def _is_mock(seen: Evidence) -> bool:
    return seen.model.engine.kind is EngineKind.MOCK


def _handover(seen: Evidence) -> Finding:
    if seen.model.pools.aggregated:
        return _AGGREGATED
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
    # vLLM counts tokens as received when it asks for them, even if the read then fails.
    reads, failed = seen.grown(Role.DECODE, READS), seen.grown(Role.DECODE, FAILED_READS)
    if reads <= failed:
        return Finding(Verdict.FAIL, f"decode read KV {reads:,.0f} times, and failed to {failed:,.0f} times", remedy)
    return _judged(
        received > 10 * computed, f"decode received {received:,.0f} prompt tokens and computed {computed:,.0f}", remedy
    )


def _same_answer(seen: Evidence) -> Finding:
    if _is_mock(seen):
        return _MOCK
    first, *repeats = seen.answers
    if (cache := seen.model.cache) and cache.disk and cache.disk.compression is not Compression.NONE:
        repeats = repeats[:1]
    is_same = all(_agree(first, repeat) for repeat in repeats)
    detail = f"the prompt got {'the same' if is_same else 'another'} answer once it was cached"
    remedy = "Cached or transferred KV is wrong. Run `purge`, and compare the pools' images and `args`."
    return _judged(is_same, detail, remedy)


def _concurrent_answers(seen: Evidence) -> Finding:
    if not seen.differential:
        return _MOCK
    pairs = seen.differential.pairs
    if error := next((answer.error for pair in pairs for answer in pair if answer.error), None):
        return Finding(Verdict.FAIL, error, "Look for errors in the workers' logs.")
    same = sum(_agree(*pair) for pair in pairs)
    detail = f"{same} of {len(pairs)} choices, asked for at once, equal the answer that their prompt gets alone"
    remedy = "Requests get each other's KV. Stop serving, and see that the workers' image is of this release."
    return _judged(same == len(pairs), detail, remedy)


def _leases(seen: Evidence) -> Finding:
    if not seen.differential or seen.model.pools.aggregated:
        return _AGGREGATED if seen.differential else _MOCK
    if (is_held := seen.differential.holds_blocks) is None:
        return Finding(Verdict.NOT_CHECKED, "prefill holds blocks, but the deployment is not idle")
    remedy = "Decode does not read them, or prefill does not hear that it has. Look for NIXL errors in both logs."
    return _judged(not is_held, f"prefill holds {'' if is_held else 'no '}blocks after the answers", remedy)


def _agree(first: Answer, second: Answer) -> bool:
    """Up to a tie, after which they have no reason to."""
    for one, other in zip(first.tokens, second.tokens, strict=False):
        odds = [place.logprobs.get(token.text, -math.inf) for place in (one, other) for token in (one, other)]
        if max(odds) - min(odds) > _TIE:
            return False
        if one.text != other.text:
            break
    return True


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
    if seen.grown(CACHE, SHARED_CACHE_CHUNKS, call="load"):
        return Finding(
            Verdict.NOT_CHECKED, "the shared tier served hits meanwhile, and LMCache counts the two together"
        )
    found = seen.grown(CACHE, TIER_HITS["disk"])
    remedy = "See that `cache.disk.path` is writable and has room, and look for LMCache's errors in the workers' logs."
    return _judged(found > 0, f"{found:,.0f} tokens were read back", remedy)


def _shared(seen: Evidence) -> Finding:
    if not (seen.model.cache and seen.model.cache.shared):
        return Finding(Verdict.NOT_CHECKED, "the spec has no shared tier")
    if _is_mock(seen):
        return _MOCK
    if faults := shared_cache_faults(seen.after[CACHE].values()):
        return Finding(Verdict.FAIL, faults[0], "See that the store runs, has room, and can be reached by the workers.")
    if len(seen.after[CACHE]) < 2:
        return Finding(Verdict.NOT_CHECKED, "the store answers, but a hit across workers needs two that prefill")
    if not seen.elsewhere or seen.elsewhere.error:
        remedy = "See that all workers have the same weights, GPUs and image, and the same folder or store."
        return Finding(Verdict.FAIL, "no other worker found the prompt", remedy)
    is_same = _agree(seen.answers[0], seen.elsewhere)
    detail = f"another worker loaded the prompt, and gave {'the same' if is_same else 'another'} answer"
    return _judged(is_same, detail, "The store returns wrong KV. Run `purge`, and see who else can write to it.")


def _transfer(seen: Evidence) -> Finding:
    if _is_mock(seen) or seen.model.pools.aggregated:
        return _MOCK if _is_mock(seen) else _AGGREGATED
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
        return _MOCK if _is_mock(seen) else Finding(Verdict.NOT_CHECKED, "no worker reports one")
    wanted = str(seen.model.engine.block_size)
    remedy = "vLLM has chosen another size for this model. Set `engine.blockSize` to it."
    return _judged(sizes == {wanted}, f"workers use {', '.join(sorted(sizes))} tokens, and the router {wanted}", remedy)


def _targets(seen: Evidence) -> Finding:
    cold, targets = seen.answers[0], seen.model.targets
    detail = f"TTFT {cold.ttft_s * 1000:,.0f} ms for {cold.prompt_tokens:,} tokens, ITL {cold.itl_s * 1000:,.0f} ms"
    is_met = cold.ttft_s <= targets.ttft and cold.itl_s <= targets.itl
    if not is_met and seen.grown(FRONTEND, "dynamo_frontend_requests_started_total") > len(seen.answers):
        return Finding(Verdict.NOT_CHECKED, f"{detail}, but the deployment is not idle")
    return _judged(
        is_met, detail, "More workers will not help. Relax the targets, or give each worker more or faster GPUs."
    )


_CHECKS: dict[str, Callable[[Evidence], Finding]] = {
    "prefill to decode": _handover,
    "same answer": _same_answer,
    "concurrent answers": _concurrent_answers,
    "leases": _leases,
    "KV routing": _router,
    "RAM tier": _ram,
    "disk tier": _disk,
    "shared tier": _shared,
    "transfer speed": _transfer,
    "block size": _block_size,
    "targets when idle": _targets,
}


def findings(seen: Evidence | None) -> Iterator[tuple[str, Finding]]:
    """`seen` is None for a model without a frontend."""
    error = seen.answers[-1].error if seen else "no frontend is ready"
    yield (
        "answers",
        _judged(not error, error or "each request was answered", "Look at `status` for a pool without ready workers."),
    )
    for name, check in _CHECKS.items():
        yield name, check(seen) if seen and not error else Finding(Verdict.NOT_CHECKED, "a request failed")
