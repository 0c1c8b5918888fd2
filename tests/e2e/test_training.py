"""The real training libraries, and what they make on the real engine."""

import csv
import json
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.backends.local.engine_env import training_python
from orchestrator.distill.examples import read_answers
from orchestrator.sources.resolve import fetch
from tests.support.deployment import TRIMTAB, marked_processes, running, trimtab
from tests.support.lessons import write_lesson
from tests.support.specs import QUICK_CPU, SMALL_MODEL, write_spec
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1500)]
TOPICS = ("cooking pasta", "sailing boats", "ancient Rome", "football tactics")
SHRINK = """
import sys, transformers as t
config = t.AutoConfig.from_pretrained(sys.argv[1], num_hidden_layers=2)
t.AutoModelForCausalLM.from_pretrained(sys.argv[1], config=config).save_pretrained(sys.argv[2])
t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The small model's first two layers."""
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([training_python(print), "-c", SHRINK, fetch(SMALL_MODEL), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def codes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codes")
    (folder / "items.csv").write_text("id,title\n" + "".join(f"{n},{title_of(n)}\n" for n in range(64)))
    flags = ("--id=id", "--text=title", "--codebook-size=4", "--steps=60", "--out", folder / "ids")
    run = trimtab("semantic-ids", "fit", folder / "items.csv", *flags, timeout_s=900)
    assert run.returncode == 0, run.stderr
    return folder / "ids"


def title_of(number):
    return f"A guide to {TOPICS[number % 4]} part {number // 4}"


def ids_in(folder):
    return {row["id"]: row["code"] for row in csv.DictReader((folder / "ids.csv").read_text().splitlines())}


def distill_arguments(student, folder, rows, *more):
    requests, answers = write_lesson(folder, rows)
    return [
        "distill",
        "--student",
        student,
        "--requests",
        requests,
        "--answers",
        answers,
        "--out",
        folder / "out",
        *more,
    ]


def test_like_items_share_a_first_code_and_new_ones_change_no_old_one(codes, tmp_path):
    before = ids_in(codes)
    assert len(set(before.values())) == 64
    assert all(re.fullmatch(r"<a_\d><b_\d><c_\d>(<d_\d+>)?", code) for code in before.values())
    assert all(len({before[str(n)][:5] for n in range(topic, 64, 4)}) <= 2 for topic in range(4))
    (tmp_path / "new.csv").write_text(f"ID;Title\n1;Another title now\nnew;{title_of(2)}\n")
    run = trimtab("semantic-ids", "encode", codes, tmp_path / "new.csv")
    after = ids_in(codes)
    assert run.stdout.split() == ["id,code", f"1,{before['1']}", f"new,{after['new']}"]
    assert before.items() < after.items() and after["new"].startswith(before["2"][:15] + "<d_")
    coded = trimtab("semantic-ids", "rewrite", codes, f'He read "{title_of(5)}"').stdout
    assert (
        coded == f'He read "{before["5"]}"\n' and title_of(5) in trimtab("semantic-ids", "decode", codes, coded).stdout
    )


def test_given_embeddings_fill_the_codebooks_and_are_reconstructed(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "e.npy", rng.normal(size=(16, 24))[np.arange(512) % 16] + rng.normal(0, 0.2, (512, 24)))
    (tmp_path / "items").write_text("id\n" + "".join(f"{n}\n" for n in range(512)))
    flags = (
        "--id=id",
        "--embeddings",
        tmp_path / "e.npy",
        "--codebook-size=16",
        "--steps=200",
        "--out",
        tmp_path / "ids",
    )
    result = json.loads(trimtab("semantic-ids", "fit", tmp_path / "items", *flags, "--json").stdout)
    assert min(result["codebook_use"]) > 0.8 and result["reconstruction_error"] < 0.1
    assert "would change the codes" in trimtab("semantic-ids", "fit", tmp_path / "items", *flags).stderr


def test_an_example_that_is_too_long_is_refused_before_any_training(tiny, tmp_path):
    run = trimtab(*distill_arguments(tiny, tmp_path, [("a", "1"), ("b", "2"), ("word " * 9000, "3")]))
    assert run.returncode == 2 and "requests.jsonl:3: with its answer it has 9,0" in run.stderr
    assert "Training" not in run.stderr


def test_a_killed_run_goes_on_and_its_codes_are_served_as_they_were_evaluated(tiny, codes, tmp_path):
    numbers = random.Random(0).sample(range(8, 64), 48)
    rows = [(f"Topic of: {title_of(n)}", json.dumps({"topic": TOPICS[n % 4].split()[0]})) for n in numbers]
    (tmp_path / "short").write_text("Sort.")
    tuning = ("--epochs=10", "--learning-rate=4e-3", "--held-out=0.2", "--instruction", tmp_path / "short", "--name=m")
    arguments, out = distill_arguments(tiny, tmp_path, rows, "--semantic-ids", codes, *tuning), tmp_path / "out"
    environment = {**os.environ, "TRIMTAB_TEST_RUN": str(tmp_path)}
    with subprocess.Popen([*TRIMTAB, *map(str, arguments)], env=environment) as first:
        wait_for(lambda: first.poll() is not None or any(out.glob("work/checkpoints/*/whole")), 300)
        first.kill()
    wait_for(lambda: not marked_processes(str(tmp_path)))
    assert "holds a model from other examples or settings" in trimtab(*arguments, "--rank=4").stderr
    run = trimtab(*arguments, "--json", timeout_s=900)
    assert run.returncode == 0 and "Going on from step" in run.stderr, run.stderr
    base, student, teacher = json.loads(run.stdout)["models"].values()
    assert student["valid_json"] > 0.8 and student["agreement"] > max(base["agreement"], 0.5)
    assert student["input_tokens"] < teacher["input_tokens"] - 12

    evaluated = [json.loads(line) for line in (out / "evaluation.jsonl").read_text().splitlines()]
    with running(write_spec(tmp_path, source=str(out), engine=QUICK_CPU, pools={"aggregated": {"max": 1}})) as up:
        assert (
            trimtab("batch", up.url, "--input", out / "held-out.jsonl", "--output", tmp_path / "served").returncode == 0
        )
    served = read_answers(tmp_path / "served")
    assert all(
        "<a_" in row["prompt"] and served[row["custom_id"]].message.content == row["student"] for row in evaluated
    )


def test_the_journeys_example_goes_the_whole_way_on_a_few_logs(tmp_path):
    command = [sys.executable, "-m", "examples.journeys.distill", "--logs=14", "--epochs=4", "--out", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "2 of 2 answers are those of the evaluation" in run.stdout
    losses = [loss for _, loss in json.loads((tmp_path / "student/result.json").read_text())["losses"]]
    evaluated = [json.loads(line) for line in (tmp_path / "student/evaluation.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2 and any(row["student"] != row["base"] for row in evaluated)
