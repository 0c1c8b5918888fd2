"""A plan, as a result file and in words."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml

from orchestrator.planning.candidates import Candidate
from orchestrator.planning.designs import Data
from orchestrator.planning.plan import KINDS, Plan
from orchestrator.planning.trials import Trial
from orchestrator.report.result import FORMAT
from orchestrator.report.words import cost_in_words, milliseconds, money, percent
from orchestrator.spec.units import format_size

_FIGURES = ("requests", "failed", "attainment", "ttft_p99_ms", "gpu_hours")
_SIZE_AND_HARDWARE = ("min", "max", "initial", "gpu", "gpus", "dataParallel", "expertParallel")


def shown_trial(candidate: Candidate | None) -> Trial | None:
    """Of fixed pools that never held, no one trial stands for all."""
    if not (candidate and candidate.trials):
        return None
    return candidate.trials[0] if candidate.is_autoscaled else candidate.best


def spec_of(plan: Plan, candidate: Candidate) -> Data:
    if candidate.is_autoscaled or not candidate.best:
        return plan.designer.spec(candidate.design, candidate.first)
    return plan.designer.spec(candidate.design, candidate.best.pools, is_fixed=True)


def pools_of(plan: Plan, candidate: Candidate) -> Data:
    return dict(spec_of(plan, candidate)["models"][plan.designer.base.name]["pools"])


def plan_result(plan: Plan) -> dict[str, Any]:
    def described(candidate: Candidate | None) -> dict[str, Any] | None:
        trial = shown_trial(candidate)
        return asdict(trial) | {"spec_pools": pools_of(plan, candidate)} if trial and candidate else None

    winner, split = plan.winner, shown_trial(plan.of_kind("fixed split"))
    autoscaled = winner if winner and winner.is_autoscaled else plan.of_kind(f"autoscaled {plan.designer.own.form}")
    shown = split or shown_trial(autoscaled) or shown_trial(winner)
    reason = "cheapest fixed split" if split else "initial sizes"
    return {
        "format": FORMAT,
        "engine": "simulated",
        **{key: getattr(shown, key, None) for key in _FIGURES},
        "timeline": [{"time_s": 0, "desired": shown.pools, "reason": reason}] if shown else [],
        "winner": winner and ("autoscaled" if winner.is_autoscaled else winner.kind),
        "cheapest": described(winner),
        **{key: (described(winner) or {}).get(key) for key in ("tokens", "cost")},
        "best": described(plan.of_kind("fixed split")),
        "aggregated": described(plan.of_kind("fixed aggregated")),
        "autoscaled": described(autoscaled),
        **{kind.replace(" ", "_"): described(plan.of_kind(kind)) for kind in KINDS[2:]},
        "gpus": {gpu: described(plan.on_gpu(gpu)) for gpu in plan.designer.prices},
        "changes": {name: asdict(trial) for name, trial in plan.changes.items()},
        "looser": [
            {
                f"{it.target}_ms": it.seconds * 1000,
                "saves": _saving(plan, it.cheapest),
                "cheapest": described(it.cheapest),
            }
            for it in plan.looser
        ],
        "shared_cache": [asdict(trial) | {"size_bytes": size} for size, trial in plan.by_cache_size.items()],
        "ruled_out": [it.layout._asdict() | {"roles": it.roles, "reason": it.reason} for it in plan.ruled_out],
        "losers": [{"name": name, "reason": why} for name, why in losers(plan)],
        "trials": [asdict(trial) for it in plan.candidates if not it.is_autoscaled for trial in it.trials],
        "router": plan.router,
    }


def plan_verdict(plan: Plan) -> str:
    if not (plan.winner and (best := plan.winner.best)):
        return "Nothing holds within the spec's bounds and budget. Raise them, or relax the targets."
    cost = cost_in_words(asdict(best.cost)) if best.cost else f"{best.gpu_hours:.3g} GPU-hours"
    name = name_of(plan.winner)
    return f"{name[0].upper()}{name[1:]} is the cheapest that holds, at {cost}."


def in_words(kind: str) -> str:
    """The keys of `result.json` say "split", where people say "disaggregated"."""
    return kind.replace("split", "disaggregated")


def name_of(candidate: Candidate) -> str:
    kind = in_words(candidate.kind)
    return f"{kind} on {hardware}" if (hardware := _hardware(candidate)) else kind


def describe_sizes(trial: Trial) -> str:
    return ", ".join(f"{size} {role}" for role, size in trial.pools.items())


def plan_table(plan: Plan) -> list[tuple[str, ...]]:
    """Its header, and its rows."""
    named = {kind: plan.of_kind(kind) for kind in KINDS}
    named |= {f"{gpu} alone": plan.on_gpu(gpu) for gpu in plan.designer.prices if len(plan.designer.prices) > 1}
    rows = [(name, candidate, shown_trial(candidate)) for name, candidate in named.items()]
    rows += [(name, named["fixed split"], trial) for name, trial in plan.changes.items()]
    unit = "an hour" if plan.designer.prices or plan.designer.base.prices else "GPU-h"
    table: list[tuple[str, ...]] = [("", "workers", "attains", "p99 TTFT", "cached", unit)]
    for name, candidate, trial in rows:
        if not (candidate and trial):
            table.append((in_words(name), "none holds", *"----"))
            continue
        attains = _attainment_text(trial)
        figures = attains, milliseconds(trial.ttft_p99_ms), f"{trial.cached_share:.0%}", _cost_text(trial)
        table.append((in_words(name), _workers(candidate, trial), *figures))
    return table


def cache_table(plan: Plan) -> list[tuple[str, ...]]:
    """Its header and its rows, or nothing. The store's own cost is not in it."""
    unit = "GPUs an hour" if plan.designer.prices or plan.designer.base.prices else "GPU-h"
    rows: list[tuple[str, ...]] = [
        (format_size(size) if size else "none", f"{trial.cached_share:.0%}", _attainment_text(trial), _cost_text(trial))
        for size, trial in plan.by_cache_size.items()
    ]
    return [("shared cache, with autoscaled pools", "cached", "attains", unit), *rows] if rows else []


def _attainment_text(trial: Trial) -> str:
    return percent(trial.attainment) + ("" if trial.holds else ", fails")


def savings(plan: Plan) -> Iterator[str]:
    for it in plan.looser:
        target = f"{'A TTFT' if it.target == 'ttft' else 'An ITL'} target of {milliseconds(it.seconds * 1000)}"
        if not (it.cheapest and (trial := it.cheapest.best)):
            yield f"{target} would {'save nothing' if plan.winner else 'not hold either'}."
            continue
        saves = "hold" if (share := _saving(plan, it.cheapest)) is None else f"save {share:.0%}"
        sizes = "" if it.cheapest.is_autoscaled else f" ({describe_sizes(trial)})"
        unit = "an hour" if trial.cost else "GPU-hours"
        yield f"{target} would {saves}: {name_of(it.cheapest)}{sizes}, at {_cost_text(trial)} {unit}."


def ruled_out(plan: Plan) -> Iterator[tuple[str, str]]:
    for it in plan.ruled_out:
        yield f"{it.layout}{'' if len(it.roles) == 3 else ' as ' + ' or '.join(it.roles)}", it.reason


def losers(plan: Plan) -> Iterator[tuple[str, str]]:
    """The closest first."""
    winner = plan.winner
    for candidate in sorted(
        plan.candidates, key=lambda it: (not it.trials, not it.best, it.best and it.best.objective)
    ):
        if candidate is not winner:
            yield name_of(candidate), _why_it_lost(candidate, winner.best if winner else None)


def lines_to_paste(plan: Plan) -> str | None:
    fixed = [it for kind in KINDS[:2] if (it := plan.of_kind(kind)) and it.best]
    if not fixed:
        return None
    pools = pools_of(plan, plan.winner if plan.winner in fixed and plan.winner else fixed[0])
    flow = {role: {key: pool[key] for key in _SIZE_AND_HARDWARE if key in pool} for role, pool in pools.items()}
    return yaml.safe_dump({"pools": flow}, default_flow_style=None, sort_keys=False, width=200).strip()


def _why_it_lost(candidate: Candidate, winner: Trial | None) -> str:
    if candidate.obstacle:
        return candidate.obstacle
    if (best := candidate.best) and winner:
        return f"it holds, and costs {best.objective / winner.objective - 1:.0%} more"
    if candidate.trials:
        trial = max(candidate.trials, key=lambda trial: trial.attainment)
        figures = f"{percent(trial.attainment)} attain, and p99 TTFT is {milliseconds(trial.ttft_p99_ms)}"
        if candidate.is_autoscaled:
            return f"it does not hold: {figures}"
        return f"no size that was tried holds within the bounds; at best, with {describe_sizes(trial)}, {figures}"
    if winner and candidate.floor >= winner.objective:
        return f"at its pools' `min` it already costs {money(candidate.floor)} an hour"
    if winner and candidate.estimate > winner.objective:
        return f"it is estimated to cost {money(candidate.estimate)} an hour, so it was not replayed"
    needs = " and ".join(f"{need:.1f} {role}" for role, need in candidate.needs.items())
    return f"by arithmetic it needs {needs} workers; cheaper sizes or better candidates were tried first"


def _saving(plan: Plan, other: Candidate | None) -> float | None:
    if not (plan.winner and plan.winner.best):
        return None
    return 1 - other.best.objective / plan.winner.best.objective if other and other.best else 0


def _workers(candidate: Candidate, trial: Trial) -> str:
    if candidate.is_autoscaled:
        return _hardware(candidate) or "vary"
    if not (layouts := candidate.design.layouts):
        return ":".join(map(str, trial.pools.values()))
    return " + ".join(f"{size} {layout}" for size, layout in zip(trial.pools.values(), layouts, strict=True))


def _hardware(candidate: Candidate) -> str:
    return " + ".join(map(str, candidate.design.layouts))


def _cost_text(trial: Trial) -> str:
    return money(trial.objective) if trial.cost else f"{trial.gpu_hours:.3g}"
