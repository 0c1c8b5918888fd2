"""`plan --gpu` beside one plain plan, an exhaustive search and AIConfigurator's pick, all on examples/trace.csv.

python -m benchmarks.hardware_search [SPEC]. The last needs the package index, to install AIConfigurator.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import yaml
from uv import find_uv_bin

from orchestrator.errors import InputError
from orchestrator.planning.candidates import Arithmetic, ranked
from orchestrator.planning.designs import DISAGGREGATED, WHOLE, Design, Designer, Layout
from orchestrator.planning.trials import all_cores, run_autoscaled, run_trial
from orchestrator.simulator.replay import replays_of
from orchestrator.spec.gpus import GPUS
from orchestrator.traffic.trace import read_trace
from tests.support.deployment import trimtab

TRACE, PRICES = Path("examples/trace.csv"), {"l40s": 1.10, "h100": 3.20, "b200": 5.50}
ASK_AICONFIGURATOR = """
import json, sys
from aiconfigurator.cli.api import cli_default
best = cli_default(**json.loads(sys.argv[1])).best_configs
print(json.dumps({form: json.loads(rows.head(1).to_json(orient="records")) for form, rows in best.items()}))
"""


def timed_plan(spec, folder, *flags):
    """With an empty cache of timings."""
    with tempfile.TemporaryDirectory() as cache:
        began_s, environment = time.monotonic(), {"XDG_CACHE_HOME": cache}
        run = trimtab(
            "plan", spec, "--trace", TRACE, "--out", folder, "--json", *flags, env=environment, timeout_s=1800
        )
        return json.loads(run.stdout), time.monotonic() - began_s


def describe(trial):
    sizes = ", ".join(f"{size} {role} on {trial.layouts[role]}" for role, size in trial.pools.items())
    return f"{trial.objective:.2f} an hour, {trial.attainment:.1%}{'' if trial.holds else ', does not hold'}: {sizes}"


def sized(replay, sizes):
    return replace(replay, cluster=replace(replay.cluster, sizes=dict(zip(replay.cluster.engines, sizes, strict=True))))


def exhaustive(designer, trace, replays, cores, ceiling):
    """Every layout that `check` accepts, autoscaled and at each fixed size that could be cheaper than `ceiling`.

    It takes only for granted that fewer workers do not hold where more did not.
    """
    layouts = [Layout(gpu, ways) for gpu in PRICES for ways in (1, 2, 4, 8)]
    firsts = {it.design: it.first for it in ranked(designer, Arithmetic(trace))[0] if it.is_autoscaled}
    held, count = [], 0

    def search(design):
        nonlocal count
        prices = [PRICES[layout.gpu] * layout.tensor_parallel for layout in design.layouts]
        try:
            subject = designer.subject(design) if sum(prices) < ceiling else None
        except InputError:
            subject = None
        if not subject:
            return
        replay, failed = replays.of(subject), []
        start = sized(replay, firsts[design].values()) if design in firsts else replay
        trials = [cores.submit(run_autoscaled, start, subject.goal).result()[0]]
        ranges = (range(max(pool.min, 1), pool.max + 1) for pool in subject.model.pools.by_role().values())
        costs = {cell: sum(map(math.prod, zip(cell, prices, strict=True))) for cell in itertools.product(*ranges)}
        for cell in sorted((cell for cell in costs if costs[cell] < ceiling), key=costs.get, reverse=True):
            if not any(all(a <= b for a, b in zip(cell, larger, strict=True)) for larger in failed):
                trials.append(cores.submit(run_trial, sized(replay, cell), subject.targets).result())
                failed += [] if trials[-1].holds else [cell]
        held.extend(trial for trial in trials if trial.holds)
        count += len(trials)
        print(*design.layouts, f"{len(trials)} replays, {sum(trial.holds for trial in trials)} hold", file=sys.stderr)

    designs = [
        Design(roles, it) for roles in (DISAGGREGATED, WHOLE) for it in itertools.product(layouts, repeat=len(roles))
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1) as threads:
        list(threads.map(search, designs))
    return min(held, key=lambda trial: trial.objective), count


def aiconfigurators_pick(designer, trace):
    """Its best for each GPU type at the mean lengths. The one with most requests for the money is taken."""
    facts, targets, picks = trace.facts(), designer.base.targets, []
    for gpu, price in PRICES.items():
        question = {"model_path": designer.base.model.source, "total_gpus": 16, "system": GPUS[gpu].system}
        question |= {"isl": round(facts["mean_input_tokens"]), "osl": round(facts["mean_output_tokens"])}
        question |= {"backend": "vllm", "ttft": targets.ttft_s * 1000, "tpot": targets.itl_s * 1000}
        command = [find_uv_bin(), "run", "--quiet", "--no-project", "--isolated", "--with=aiconfigurator==0.12.0"]
        run = subprocess.run([*command, "python", "-c", ASK_AICONFIGURATOR, json.dumps(question)], capture_output=True)
        if run.returncode:
            print(f"AIConfigurator has no pick on {gpu}: {run.stderr.decode().strip().splitlines()[-1]}")
            continue
        for row in itertools.chain(*json.loads(run.stdout.splitlines()[-1]).values()):
            parts = ("(p)", "(d)") if "(p)tp" in row else ("",)
            design = Design(
                DISAGGREGATED if len(parts) == 2 else WHOLE, tuple(Layout(gpu, int(row[f"{p}tp"])) for p in parts)
            )
            workers = [int(row.get(f"{part}workers", 1)) for part in parts]
            picks.append((row["seq/s"] / row["num_total_gpus"] / price, design, workers, row["seq/s"]))
    return max(picks, key=lambda pick: pick[0])[1:]


def main(spec, folder):
    found, search_s = timed_plan(spec, folder, *(f"--gpu={gpu}={price}" for gpu, price in PRICES.items()))
    cost, data = found["cost"]["per_hour"], yaml.safe_load((folder / "spec.yaml").read_text())
    (model,), (bounds,) = data["models"].values(), yaml.safe_load(spec.read_text())["models"].values()
    layouts = [{key: pool[key] for key in ("gpu", "gpus")} for pool in model["pools"].values()]
    model["pools"] = {role: bounds["pools"][role] | layouts[end] for role, end in (("prefill", 0), ("decode", -1))}
    (folder / "plain.yaml").write_text(yaml.safe_dump(data))
    plain_s = timed_plan(folder / "plain.yaml", folder / "plain")[1]
    print(f"simulated\nplan --gpu: {cost:.2f} an hour, {found['winner']} on {found['cheapest']['layouts']}")
    print(
        f"{search_s:.0f} s, {search_s / plain_s:.2f} times a plan of that hardware alone ({plain_s:.0f} s)", flush=True
    )
    designer, trace = Designer.load(spec, None, PRICES), read_trace(TRACE)
    with replays_of(trace.requests, folder) as replays, all_cores(replays.of(designer.base)) as cores:
        best, count = exhaustive(designer, trace, replays, cores, 1.01 * cost)
        print(f"exhaustive, {count} replays: {describe(best)}; plan is {cost / best.objective - 1:+.1%}", flush=True)
        design, workers, rate = aiconfigurators_pick(designer, trace)
        subject, copies = designer.subject(design), math.ceil(trace.rate / rate)
        for more in range(4):
            trial = run_trial(sized(replays.of(subject), [n * (copies + more) for n in workers]), subject.targets)
            print(f"AIConfigurator's pick, {f'{more} more' if more else 'for the mean rate'}: {describe(trial)}")
            if trial.holds:
                break


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1] if sys.argv[1:] else "examples/plan.yaml"), Path(name))
