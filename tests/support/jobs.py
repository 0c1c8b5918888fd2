"""Batch files, and jobs on them."""

import json
import subprocess
from contextlib import contextmanager

from tests.support.deployment import TRIMTAB


def row(name, padding="", **body):
    body = {"model": "m", "messages": [{"role": "user", "content": name + padding}], **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}) + "\n"


def write_rows(folder, count, padding="", **body):
    ids = [f"row-{index:05}" for index in range(count)]
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(row(name, padding, **body) for name in ids)
    return ids


def ids_in(path):
    return sorted(json.loads(line)["custom_id"] for line in path.read_text().splitlines())


def batch_arguments(url, folder, *more):
    return ["batch", url, "--input", folder / "in.jsonl", "--output", folder / "out.jsonl", *more]


@contextmanager
def batch_job(url, folder):
    """In the background. Leaving the block stops it."""
    with subprocess.Popen(
        [*TRIMTAB, *batch_arguments(url, folder)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
