"""`plan --gpu` on three traces: its cost beside an exhaustive search, and each saving beside planning again."""

import itertools
import math
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from benchmarks.autoscaling.families import chat, skewed_requests
from orchestrator.errors import InputError
from orchestrator.planning.candidates import Candidate
from orchestrator.planning.designs import AGGREGATED, DISAGGREGATED, Design, Designer, Layout
from orchestrator.planning.plan import planner_for
from orchestrator.planning.search import cheapest, objective_of
from orchestrator.traffic.trace import Trace, read_trace
from orchestrator.traffic.workloads import arrivals

PRICES, HEADROOM, DURATION_S = {"l40s": 1.10, "h100": 3.20}, 0.1, 420


def cases():
    rng = random.Random(0)
    yield "long prompts", "Qwen/Qwen3-32B", "3s", read_trace(Path("examples/trace.csv"), rate_scale=2).requests
    yield "conversations", "Qwen/Qwen3-8B", "2s", chat(3, rng)
    long_answers = skewed_requests(arrivals(lambda _: 4, DURATION_S, rng), rng, (900, 1000), (500, 600))
    yield "long answers", "Qwen/Qwen3-8B", "1s", list(long_answers)


def exhaustive(search, planned, ceiling):
    """Every layout that `check` accepts, autoscaled and at each fixed size that costs less than `ceiling`.

    It takes only for granted that fewer workers do not hold where more did not.
    """
    layouts = [Layout(gpu, ways) for gpu in PRICES for ways in (1, 2, 4, 8)]
    firsts = {one.design: one.first for one in planned if one.is_autoscaled}

    def trials_of(design):
        prices = [PRICES[layout.gpu] * layout.tensor_parallel for layout in design.layouts]
        try:
            pools = search.designer.subject(design).model.pools.by_role() if sum(prices) < ceiling else {}
        except InputError:
            pools = {}
        if not pools:
            return []
        trials, failed = [search.start(Candidate(design, True), firsts.get(design)).result()[0]], []
        cells = itertools.product(*(range(1, pool.max + 1) for pool in pools.values()))
        costs = {cell: sum(map(math.prod, zip(cell, prices, strict=True))) for cell in cells}
        for cell in sorted((cell for cell in costs if costs[cell] < ceiling), key=costs.get, reverse=True):
            if not any(all(a <= b for a, b in zip(cell, larger, strict=True)) for larger in failed):
                trials.append(search.start(Candidate(design, False), dict(zip(pools, cell, strict=True))).result()[0])
                failed += [] if trials[-1].holds else [cell]
        return trials

    forms = (DISAGGREGATED, AGGREGATED)
    designs = [Design(roles, it) for roles in forms for it in itertools.product(layouts, repeat=len(roles))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1) as threads:
        trials = list(itertools.chain.from_iterable(threads.map(trials_of, designs)))
    return min((trial.objective for trial in trials if trial.holds), default=math.inf), len(trials)


def measure(name, designer, trace, folder):
    with planner_for(designer, trace, HEADROOM, folder, lambda *_: None) as planner:
        plan = planner.with_what_ifs(planner.plan(), lambda *_: None)
        cost = objective_of(plan.winner)
        lowest, count = exhaustive(planner.search, plan.candidates, cost)
    print(
        f"\n{name}: {cost:.2f} an hour, {cost / min(lowest, cost) - 1:.1%} above {count} exhaustive trials", flush=True
    )
    for what_if in plan.what_ifs:
        with planner_for(what_if.designer, trace, HEADROOM, folder, lambda *_: None) as planner:
            again = objective_of(cheapest(planner.searched()[0]))
        stated, found = (max(1 - other / cost, 0) for other in (objective_of(what_if.cheapest), again))
        print(f"  {what_if.change.title}: {stated:.1%} stated, {found:.1%} by planning again", flush=True)


def main(folder):
    print("simulated")
    for name, source, ttft, requests in cases():
        pools = {"prefill": {"max": 16}, "decode": {"max": 16}}
        model = {"source": source, "targets": {"ttft": ttft, "itl": "50ms"}, "pools": pools}
        (spec := folder / "spec.yaml").write_text(yaml.safe_dump({"models": {"m": model}}))
        first_s = requests[0].due_s
        cut = [one._replace(due_s=one.due_s - first_s) for one in requests if one.due_s < DURATION_S]
        measure(name, Designer.load(spec, None, PRICES), Trace(cut, {}), folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
