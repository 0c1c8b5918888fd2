"""Draws workloads at random. A seed fixes one's shape, load, lengths, hardware, targets and start-up time."""

import itertools
import math
import random
from pathlib import Path

import numpy as np
import yaml

from orchestrator.simulator.dynamo import write_requests
from orchestrator.simulator.subject import load_subject
from orchestrator.sizing.profile import read_profile
from orchestrator.traffic.request import TRACE_BLOCK_TOKENS, Request
from orchestrator.traffic.workloads import arrivals

DURATION_S = 2 * 3600
HARDWARE = (("Qwen/Qwen3-8B", "l40s"), ("Qwen/Qwen3-8B", "h100"), ("Qwen/Qwen3-32B", "b200"))
BUSY_WORKERS = (3, 16)  # on average, over both pools
MAX_WORKERS = 48


def skewed_requests(times_s, rng, prompts=(800, 6000), answers=(100, 900)):
    """Log-normal lengths, as in public traces. Their medians are drawn from the given ranges."""
    prompt, answer = (math.exp(rng.uniform(*map(math.log, span))) for span in (prompts, answers))
    for due_s in times_s:
        input_tokens = min(math.ceil(prompt * rng.lognormvariate(0, 0.7)), 24_000)
        yield Request(due_s, input_tokens, min(math.ceil(answer * rng.lognormvariate(0, 0.7)), 6000))


def wandering_rate(rate, rng):
    """Part of a day's wave, with a random walk of a few minutes on top of it."""
    knots_s = np.arange(0, DURATION_S + 1, 180)
    walk = np.cumsum([rng.gauss(0, 0.07) for _ in knots_s])
    wave = rng.uniform(0.2, 0.8) * np.sin(math.tau * (knots_s / DURATION_S * rng.uniform(0.3, 1) + rng.random()))
    shape = np.exp(wave + walk)
    per_second = np.interp(np.arange(DURATION_S + 1), knots_s, rate * shape / shape.mean()).tolist()
    return lambda time_s: per_second[int(time_s)]


def day(rate, rng):
    return skewed_requests(arrivals(wandering_rate(rate, rng), DURATION_S, rng), rng)


def jobs(rate, rng):
    """Steady load, and a scheduled job on top of it."""
    period_s, factor, share = rng.uniform(420, 1200), rng.uniform(1.4, 2.2), rng.uniform(0.1, 0.3)

    def rate_at(time_s):
        return rate * factor if time_s % period_s > (1 - share) * period_s else rate

    return skewed_requests(arrivals(rate_at, DURATION_S, rng), rng)


def shift(rate, rng):
    """Steady arrivals, of which now most have long prompts, and now most have long answers."""
    turns_s, takes_s = [rng.uniform(1200, 2000) + 1800 * turn for turn in range(3)], rng.uniform(90, 600)
    knots_s = [time_s for turn_s in turns_s for time_s in (turn_s, turn_s + takes_s)]
    shares = np.interp(np.arange(DURATION_S + 1), knots_s, [0.85, 0.15, 0.15, 0.85, 0.85, 0.15]).tolist()
    of_prompts = arrivals(lambda time_s: rate * shares[int(time_s)], DURATION_S, rng)
    of_answers = arrivals(lambda time_s: rate * (1 - shares[int(time_s)]), DURATION_S, rng)
    long_prompts = skewed_requests(of_prompts, rng, (5000, 8000), (40, 90))
    return sorted([*long_prompts, *skewed_requests(of_answers, rng, (700, 1500), (600, 1000))])


def chat(rate, rng):
    """Conversations over a document. Each turn repeats the turns before it."""
    new_ids, turns = itertools.count(), []
    for due_s in arrivals(wandering_rate(rate / 7, rng), DURATION_S, rng):
        prompt, whole_blocks = rng.randint(2000, 13_000), []
        for _ in range(rng.randint(2, 12)):
            whole_blocks += itertools.islice(new_ids, prompt // TRACE_BLOCK_TOKENS - len(whole_blocks))
            turns.append(turn := Request(due_s, prompt, rng.randint(60, 450), tuple(whole_blocks)))
            due_s += rng.uniform(15, 30) + rng.expovariate(1 / 35)
            prompt += turn.output_tokens + rng.randint(30, 900)
    return sorted(turn for turn in turns if turn.due_s < DURATION_S)


FAMILIES = (day, jobs, shift, chat)


def seeds_of(family_name, first):
    """From `first` on. Without a name, all of them."""
    return (seed for seed in itertools.count(first) if family_name in (None, FAMILIES[seed % len(FAMILIES)].__name__))


def draw(seed, folder: Path):
    """Writes the seed's spec and trace, and gives the spec's path. The families take turns."""
    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    spec = folder / f"{family.__name__}-{seed}.yaml"
    while True:
        (source, gpu), startup_s = rng.choice(HARDWARE), round(math.exp(rng.uniform(math.log(60), math.log(300))))
        model = {"source": source, "targets": {"ttft": "1s", "itl": "1s"}}
        model["simulated"] = {"gpu": gpu, "startup": f"{startup_s}s"}
        spec.write_text(yaml.safe_dump({"models": {spec.stem: model}}))
        profile = read_profile(load_subject(spec, None).model.simulated.profile)
        requests = list(family(rng.uniform(1, 4.5), rng))
        if keys := targets_and_pools(requests, profile, rng):
            spec.write_text(yaml.safe_dump({"models": {spec.stem: model | keys}}))
            write_requests(requests, spec.with_suffix(".jsonl"))
            return spec


def targets_and_pools(requests, profile, rng):
    """Targets that an idle worker meets with ease, and first sizes for the first ten minutes. None for an odd load."""
    due_s, prompts, answers = np.array([request[:3] for request in requests]).T
    prefill_ms = np.interp(prompts, profile.prompt_tokens, profile.prefill_ms)
    ttft_ms = max(np.percentile(prefill_ms, 95) * rng.uniform(2.5, 6), 500)

    contexts = prompts + answers / 2
    steps_ms = profile.step_ms[:, np.searchsorted(profile.context_tokens, contexts.mean())]
    itl_ms = steps_ms[0] * rng.uniform(1.6, 2.6)
    held_tokens = np.interp(itl_ms, np.maximum.accumulate(steps_ms), profile.held_tokens)
    worker_s = {"prefill": prefill_ms / 1000, "decode": answers * itl_ms / 1000 * contexts / held_tokens}

    if not BUSY_WORKERS[0] <= sum(map(sum, worker_s.values())) / DURATION_S <= BUSY_WORKERS[1]:
        return None
    busy_at_first = {role: seconds[due_s < 600].sum() / 600 for role, seconds in worker_s.items()}
    pools = {role: {"max": MAX_WORKERS, "initial": math.ceil(1.3 * busy + 0.5)} for role, busy in busy_at_first.items()}
    return {"targets": {"ttft": f"{ttft_ms:.0f}ms", "itl": f"{itl_ms:.0f}ms"}, "pools": pools}
