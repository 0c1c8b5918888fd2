"""The changes that might make a plan cheaper. Each is searched for as the plan itself was, so a saving was replayed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from orchestrator.planning.candidates import Arithmetic, Candidate, in_both_forms, ranked
from orchestrator.planning.designs import DISAGGREGATED, Data, Designer
from orchestrator.planning.search import Search, cheapest, objective_of
from orchestrator.pools import ROLE_CHANGE_S
from orchestrator.sizing.footprint import names_a_gpu
from orchestrator.sizing.speculation import assumed_rates, tokens_per_step
from orchestrator.spec.engine_args import drafting_of
from orchestrator.traffic.trace import Trace

LEAST_SAVING = 0.02  # replays of one layout differ by about that much
_LOOSER = {"ttft": ("A TTFT", 2), "itl": ("An ITL", 1.5)}
_DRAFTED_TOKENS = 3
_SHARED_CACHE = {"cpu": "16Gi", "shared": {"size": "512Gi"}}


@dataclass(frozen=True)
class Change:
    name: str  # in `result.json`
    title: str
    keys: Data  # of the model
    assumption: str
    concerns: Callable[[Candidate], bool] = lambda _: True
    target_s: float | None = None  # of a looser target


@dataclass(frozen=True)
class WhatIf:
    change: Change
    designer: Designer
    cheapest: Candidate | None  # if one is cheaper than the plan's
    trials: int


def changes_for(designer: Designer, trace: Trace) -> Iterator[Change]:
    """Those that the spec has not made yet, and that a replay can show."""
    model, shape = designer.base.model, designer.base.shape
    for key, (article, times) in _LOOSER.items():
        target_ms = round(getattr(model.targets, key) * times * 1000, 3)
        title, keys = f"{article} target of {target_ms:,.10g} ms", {"targets": {key: f"{target_ms:.10g}ms"}}
        yield Change(key, title, keys, "your users accept that", target_s=target_ms / 1000)

    if designer.prices or names_a_gpu(model):  # a profile has timings for one type of weights and KV only
        quality = "the answers stay good enough, which you must test"
        if shape and not shape.quantization:
            args = [*model.engine.args, "--quantization=fp8"]
            yield Change("fp8_weights", "FP8 weights", {"engine": {"args": args}}, quality)
        if model.engine.kv_cache_dtype == "auto" and not (shape and shape.has_fp8_kv):
            yield Change("fp8_kv", "FP8 KV", {"engine": {"kvCacheDtype": "fp8"}}, quality)

    if not drafting_of(model):
        method = "mtp" if shape and shape.mtp_layers else "ngram"
        rates = model.simulated.accept_rates or assumed_rates(method)[:_DRAFTED_TOKENS]
        speculation = {"speculation": {"method": method, "tokens": len(rates)}, "simulated": {"acceptRates": rates}}
        assumption = (
            f"a step writes {tokens_per_step(rates):.2f} tokens; `status` shows how well drafts do on your text"
        )
        yield Change("speculation", f"Speculative decoding with {method}", speculation, assumption)

    if trace.shares_prefixes() and not (model.cache and model.cache.shared):
        cache = {"shared": _SHARED_CACHE["shared"]} if model.cache else _SHARED_CACHE
        assumption = f"the store moves {model.simulated.shared_cache_gb_per_s:g} GB/s; its own cost is not counted"
        yield Change("shared_cache", "A shared cache of 512 GiB", {"cache": cache}, assumption)

    if not model.role_change:
        assumption = f"a change takes {ROLE_CHANGE_S:g} s, as it does on a CPU"
        yield Change("role_change", "Changes of role", {"roleChange": True}, assumption, _could_change_roles)


def search_with(change: Change, search: Search, arithmetic: Arithmetic | None, winner: Candidate | None) -> WhatIf:
    designer, ceiling = search.designer.changed(**change.keys), (1 - LEAST_SAVING) * objective_of(winner)
    search = replace(search, designer=designer, ceiling=ceiling)
    candidates = ranked(designer, arithmetic)[0] if arithmetic else in_both_forms(designer)
    for candidate in (one for one in candidates if not change.concerns(one)):
        candidate.obstacle = "the change does nothing for it"
    if arithmetic:
        # Estimates are rough, and the plan's own hardware is known to work.
        for candidate in (one for one in candidates if winner and one.design == winner.design):
            search.enter(candidate, ceiling)
        search.challenge(candidates)
    else:
        search.of_sizes(candidates)
    best = cheapest(one for one in candidates if objective_of(one) < ceiling)
    return WhatIf(change, designer, best, sum(len(one.trials) for one in candidates))


def _could_change_roles(candidate: Candidate) -> bool:
    design = candidate.design
    return candidate.is_autoscaled and design.roles == DISAGGREGATED and len(set(design.layouts)) <= 1
