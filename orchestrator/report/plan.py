"""A plan, as a result file and in words."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import yaml

from orchestrator.planning.candidates import Candidate
from orchestrator.planning.designs import Data, Designer
from orchestrator.planning.plan import KINDS, Plan
from orchestrator.planning.search import objective_of
from orchestrator.planning.trials import SAME_COST, Trial
from orchestrator.planning.what_ifs import LEAST_SAVING, WhatIf
from orchestrator.report.result import FORMAT
from orchestrator.report.words import cost_in_words, milliseconds, money, percent
from orchestrator.spec.units import format_size

_FIGURES = ("requests", "failed", "attainment", "ttft_p99_ms", "gpu_hours")
_SIZE_AND_HARDWARE = (
    "min",
    "max",
    "initial",
    "gpu",
    "gpus",
    "nodes",
    "dataParallel",
    "pipelineParallel",
    "expertParallel",
)


def shown_trial(candidate: Candidate | None) -> Trial | None:
    """Of fixed pools that never held, no one trial stands for all."""
    if not (candidate and candidate.trials):
        return None
    return candidate.trials[0] if candidate.is_autoscaled else candidate.best


def spec_of(designer: Designer, candidate: Candidate) -> Data:
    if candidate.is_autoscaled or not candidate.best:
        return designer.spec(candidate.design, candidate.first)
    return designer.spec(candidate.design, candidate.best.pools, is_fixed=True)


def pools_of(designer: Designer, candidate: Candidate) -> Data:
    return dict(spec_of(designer, candidate)["models"][designer.base.name]["pools"])


def plan_result(plan: Plan) -> dict[str, Any]:
    def described(candidate: Candidate | None, designer: Designer = plan.designer) -> dict[str, Any] | None:
        trial = shown_trial(candidate)
        return asdict(trial) | {"spec_pools": pools_of(designer, candidate)} if trial and candidate else None

    def outcome_of(what_if: WhatIf) -> dict[str, Any]:
        return {"saves": _saving(plan, what_if.cheapest), "cheapest": described(what_if.cheapest, what_if.designer)}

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
        "runner_up": described(plan.runner_up),
        "headroom": plan.headroom,
        "max_rate_scale": plan.margin and plan.margin.max_rate_scale,
        "breaks_at_rate_scale": plan.margin and plan.margin.breaks_at,
        "worker_loss": plan.margin and {role: asdict(loss) for role, loss in plan.margin.losses.items()},
        "looser": [
            {f"{it.change.name}_ms": it.change.target_s * 1000} | outcome_of(it)
            for it in plan.what_ifs
            if it.change.target_s
        ],
        "what_ifs": [
            {"name": it.change.name, "keys": it.change.keys, "assumption": it.change.assumption, "trials": it.trials}
            | outcome_of(it)
            for it in plan.what_ifs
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
    headroom = f" with {percent(plan.headroom)} more traffic" if plan.headroom else ""
    return f"{_capitalized(name_of(plan.winner))} is the cheapest that holds{headroom}, at {cost}."


def summary(plan: Plan) -> Iterator[tuple[str, str]]:
    """What a buyer needs to know, by its heading."""
    if not (plan.winner and (best := plan.winner.best) and (margin := plan.margin)):
        return
    gpus = " and ".join(
        f"{count} {gpu} GPU{'s' * (count > 1)}".replace("  ", " ") for gpu, count in best.peak_gpus.items()
    )
    if plan.winner.is_autoscaled:
        yield "What to buy", f"Room for {gpus}, which is the peak. The autoscaler gives back what it does not need."
    else:
        yield "What to buy", f"{gpus}, as {describe_sizes(best)} workers."
    if cost := best.cost:
        tokens = f"{money(cost.per_million_tokens)} for a million tokens of prompts and answers"
        paid = ", if you pay only for the GPUs in use" if plan.winner.is_autoscaled else ""
        yield "Cost", f"{money(cost.per_month)} a month{paid}, and {tokens}."
    limit = f"It breaks at {margin.breaks_at:g} times." if margin.breaks_at else "No more was tried."
    yield "Margin", f"It holds up to {margin.max_rate_scale:g} times this traffic. {limit}"
    for role, loss in margin.losses.items():
        replaced = f"in the {margin.startup_s:.0f} s until it is replaced"
        when = f"At the busiest time, {percent(loss.attainment_meanwhile)} of requests meet the targets {replaced}."
        if loss.was_the_only_one:
            when = f"It is the only one, so nothing is served {replaced}."
        whole = f"The whole trace {'still holds' if loss.holds else 'then fails'}, at {percent(loss.attainment)}."
        yield f"One {role} worker lost", f"{when} {whole}"
    if (second := plan.runner_up) and (trial := second.best):
        yield "Runner-up", f"{_capitalized(_with_sizes(second))}, at {_cost_with_unit(trial)}: {_beside(trial, best)}."


def _with_sizes(candidate: Candidate) -> str:
    sizes = "" if candidate.is_autoscaled or not candidate.best else f" ({describe_sizes(candidate.best)})"
    return name_of(candidate) + sizes


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _beside(trial: Trial, winner: Trial) -> str:
    if trial.objective > SAME_COST * winner.objective:
        return f"it costs {trial.objective / winner.objective - 1:.0%} more"
    return f"it costs the same, and is no safer, at {percent(trial.safety)} against {percent(winner.safety)}"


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
        attains = attainment_text(trial)
        figures = attains, milliseconds(trial.ttft_p99_ms), f"{trial.cached_share:.0%}", _cost_text(trial)
        table.append((in_words(name), _workers(candidate, trial), *figures))
    return table


def cache_table(plan: Plan) -> list[tuple[str, ...]]:
    """Its header and its rows, or nothing. The store's own cost is not in it."""
    unit = "GPUs an hour" if plan.designer.prices or plan.designer.base.prices else "GPU-h"
    rows: list[tuple[str, ...]] = [
        (format_size(size) if size else "none", f"{trial.cached_share:.0%}", attainment_text(trial), _cost_text(trial))
        for size, trial in plan.by_cache_size.items()
    ]
    return [("shared cache, with autoscaled pools", "cached", "attains", unit), *rows] if rows else []


def attainment_text(trial: Trial) -> str:
    if trial.holds:
        return percent(trial.attainment)
    return percent(trial.attainment) + (", fails" if trial.attainment_with_headroom is None else ", no headroom")


class Advice(NamedTuple):
    text: str
    lines: str | None  # for the model's section of the spec


def advice_on(plan: Plan, what_if: WhatIf) -> Advice:
    change, found = what_if.change, what_if.cheapest
    if not (found and (trial := found.best)):
        if not what_if.trials:
            return Advice(f"{change.title}: no layout with it could be replayed that might cost less.", None)
        outcome = f"cost {LEAST_SAVING:.0%} less" if plan.winner else "held"
        return Advice(f"{change.title}: no layout that was replayed with it {outcome} ({what_if.trials} tried).", None)
    saves = "hold" if (share := _saving(plan, found)) is None else f"save {share:.0%}"
    text = f"{change.title} would {saves}: {_with_sizes(found)}, at {_cost_with_unit(trial)}."
    lines = _as_lines(change.keys | {"pools": _sizes_and_hardware(what_if.designer, found)})
    return Advice(f"{text} This assumes that {change.assumption}.", lines)


def advice(plan: Plan) -> list[Advice]:
    """The largest saving first."""
    return [advice_on(plan, it) for it in sorted(plan.what_ifs, key=lambda it: objective_of(it.cheapest))]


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
    chosen = plan.winner if plan.winner in fixed and plan.winner else fixed[0]
    return _as_lines({"pools": _sizes_and_hardware(plan.designer, chosen)})


def _sizes_and_hardware(designer: Designer, candidate: Candidate) -> Data:
    pools = pools_of(designer, candidate)
    return {role: {key: pool[key] for key in _SIZE_AND_HARDWARE if key in pool} for role, pool in pools.items()}


def _as_lines(keys: Data) -> str:
    return yaml.safe_dump(keys, default_flow_style=None, sort_keys=False, width=200).strip()


def _why_it_lost(candidate: Candidate, winner: Trial | None) -> str:
    if candidate.obstacle:
        return candidate.obstacle
    if (best := candidate.best) and winner:
        return f"it holds, but {_beside(best, winner)}"
    if candidate.trials:
        trial = max(candidate.trials, key=lambda trial: trial.attainment)
        figures = f"{percent(trial.attainment)} attain, and p99 TTFT is {milliseconds(trial.ttft_p99_ms)}"
        if trial.attainment_with_headroom is not None:
            figures = f"{percent(trial.attainment)} attain, but only {percent(trial.safety)} with the headroom"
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


def _cost_with_unit(trial: Trial) -> str:
    return f"{_cost_text(trial)} {'an hour' if trial.cost else 'GPU-hours'}"
