"""The whole way on a CPU: logs, a teacher's answers, a student, and that student served and scored.

python -m examples.journeys.distill [--teacher URL --teacher-model NAME]
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

from examples.journeys.requests import request_for
from orchestrator.batch.schema import AnswerSchema
from orchestrator.distill.examples import read_answers
from orchestrator.distill.student import scores

HERE, TRIMTAB = Path(__file__).parent, [sys.executable, "-m", "orchestrator.cli"]
SCHEMA, ADAPTER = HERE / "schema.json", "student"


def trimtab(*arguments):
    print("$ trimtab", *arguments, flush=True)
    return subprocess.run([*TRIMTAB, *map(str, arguments)]).returncode


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@contextmanager
def serving(spec):
    print("$ trimtab up", spec, flush=True)
    output = spec.with_name("up.txt")
    with output.open("w") as file, subprocess.Popen([*TRIMTAB, "up", spec, "--port=0"], stdout=file, stderr=file) as up:
        try:
            while not (found := re.search(r"Serving \S+ at (\S+)", output.read_text())):
                if up.poll() is not None:
                    sys.exit(output.read_text())
                time.sleep(1)
            yield found[1]
        finally:
            up.terminate()


def main(options):
    began_s, out, answers = time.monotonic(), options.out, HERE / "answers.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    requests = (request_for(log, options.teacher_model) for log in lines_of(HERE / "logs.jsonl")[: options.logs])
    (out / "requests.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    if options.teacher:  # rows that fail are left out below
        answers = out / "answers.jsonl"
        trimtab("batch", options.teacher, "--input", out / "requests.jsonl", "--output", answers, "--schema", SCHEMA)

    spec, student = yaml.safe_load((HERE / "cpu.yaml").read_text()), out / ADAPTER
    (model,) = spec["models"].values()
    files = ("--requests", out / "requests.jsonl", "--answers", answers, "--schema", SCHEMA, "--out", student)
    tuning = (
        "--instruction",
        HERE / "student.txt",
        "--epochs",
        options.epochs,
        "--learning-rate=1e-3",
        "--held-out=0.16",
    )
    if trimtab("distill", "--student", model["source"], *files, *tuning):
        sys.exit(1)

    model |= {"adapters": {ADAPTER: f"./{ADAPTER}"}, "pools": {"prefill": {"max": 1}, "decode": {"max": 1}}}
    (out / "spec.yaml").write_text(yaml.safe_dump(spec))
    with serving(out / "spec.yaml") as url:
        if trimtab("batch", url, "--input", student / "held-out.jsonl", "--output", out / "served.jsonl"):
            sys.exit(1)

    evaluated, served = lines_of(student / "evaluation.jsonl"), read_answers(out / "served.jsonl")
    texts = [served[row["custom_id"]].message.content for row in evaluated]
    score = scores(texts, [row["teacher"] for row in evaluated], AnswerSchema(SCHEMA))
    same = sum(text.strip() == row["student"].strip() for text, row in zip(texts, evaluated, strict=True))
    print(f"Served, unguided: {score['valid_json']:.1%} valid JSON, {score['agreement']:.1%} agreement.")
    print(f"{same} of {len(texts)} answers are those of the evaluation.")
    print(f"All of it took {(time.monotonic() - began_s) / 60:.1f} minutes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", metavar="URL", help="ask this endpoint; its key comes from OPENAI_API_KEY")
    parser.add_argument("--teacher-model", default="teacher")
    parser.add_argument("--logs", type=int, help="use only so many")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--out", type=Path, default=Path("trimtab-distill"))
    main(parser.parse_args())
