"""Writes made-up workloads on other GPUs and start-up times: python -m benchmarks.autoscaling.shapes FOLDER"""

import math
import random
import sys
from pathlib import Path

import yaml

from orchestrator.simulator.dynamo import write_requests
from orchestrator.traffic.workloads import arrivals, independent

HOUR_S = 3600


def waves(rng):
    return independent(arrivals(lambda t: 12 + 9 * math.sin(math.tau * t / 600), HOUR_S, rng), 6000, 250, rng)


def moving_work(rng):
    """Long prompts give way to long answers, and back, every twenty minutes."""

    def reading(time_s):
        return 0.5 + 0.5 * math.tanh(3 * math.cos(math.tau * time_s / 2400))

    prompts = independent(arrivals(lambda t: 6 * reading(t), HOUR_S, rng), 8000, 30, rng)
    answers = independent(arrivals(lambda t: 10 * (1 - reading(t)), HOUR_S, rng), 1500, 500, rng)
    return sorted([*prompts, *answers])


def ramp(rng):
    return independent(arrivals(lambda t: 1 + 9 * (1 - abs(t / HOUR_S - 1)), 2 * HOUR_S, rng), 8000, 300, rng)


def spikes(rng):
    return independent(arrivals(lambda t: 40 if t % 240 < 20 else 4, HOUR_S, rng), 4000, 100, rng)


def step(rng):
    return independent(arrivals(lambda t: 10 if 900 < t < 1800 else 2, HOUR_S, rng), 3000, 150, rng)


def frequent_job(rng):
    return independent(arrivals(lambda t: 14 if 200 < t % 420 < 290 else 4, 2 * HOUR_S, rng), 5000, 150, rng)


def job_that_stops(rng):
    def rate(time_s):
        return 5 if time_s < 2 * HOUR_S and 900 < time_s % 1500 < 1200 else 2

    return independent(arrivals(rate, 3 * HOUR_S, rng), 4000, 250, rng)


def long_answers(rng):
    return independent(arrivals(lambda t: 1 + 0.6 * math.sin(math.tau * t / 5000), 2 * HOUR_S, rng), 600, 2500, rng)


SHAPES = {  # requests, model, GPU, start-up, TTFT, ITL, first sizes
    "waves": (waves, "Qwen/Qwen3-8B", "h100", "60s", "2s", "20ms", (4, 4)),
    "moving-work": (moving_work, "Qwen/Qwen3-8B", "l40s", "90s", "3s", "50ms", (6, 3)),
    "ramp": (ramp, "Qwen/Qwen3-32B", "b200", "240s", "3s", "25ms", (2, 2)),
    "spikes": (spikes, "Qwen/Qwen3-8B", "h100", "30s", "1s", "20ms", (4, 2)),
    "step": (step, "Qwen/Qwen3-8B", "l40s", "60s", "1s", "40ms", (2, 2)),
    "frequent-job": (frequent_job, "Qwen/Qwen3-8B", "h100", "120s", "2s", "20ms", (2, 2)),
    "job-that-stops": (job_that_stops, "Qwen/Qwen3-8B", "l40s", "150s", "3s", "50ms", (2, 2)),
    "long-answers": (long_answers, "Qwen/Qwen3-8B", "l40s", "180s", "3s", "45ms", (1, 3)),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, (requests, source, gpu, startup, ttft, itl, (prefill, decode)) in SHAPES.items():
        write_requests(requests(random.Random(0)), folder / f"{name}.jsonl")
        model = {
            "source": source,
            "targets": {"ttft": ttft, "itl": itl},
            "pools": {"prefill": {"max": 48, "initial": prefill}, "decode": {"max": 48, "initial": decode}},
            "simulated": {"gpu": gpu, "startup": startup},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"models": {name: model}}))
