import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.jobs import batch_arguments, batch_job, ids_in, row, write_rows
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock"}


def test_a_killed_worker_loses_no_row_and_the_batch_grows_no_pool(tmp_path):
    ids, output = write_rows(tmp_path, 90, " time" * 400, max_tokens=20), tmp_path / "out.jsonl"
    spec = write_spec(
        tmp_path, engine=MOCK, batch={}, router={"migrationLimit": 0}, simulated={"profile": linear_profile(tmp_path)}
    )
    with running(spec) as up, ThreadPoolExecutor() as threads:
        job = threads.submit(trimtab, *batch_arguments(up.url, tmp_path))
        up.wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 20)
        up.signal("decode-0", signal.SIGKILL)
        assert job.result().returncode == 0, job.result().stderr
        assert "→" not in up.output()
    assert ids_in(output) == ids
    bodies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    assert {(body["object"], body["usage"]["completion_tokens"]) for body in bodies} == {("chat.completion", 20)}


def test_a_batch_grows_the_pools_if_the_spec_allows_it(tmp_path):
    write_rows(tmp_path, 2000, " time" * 1000, max_tokens=5)
    spec = write_spec(
        tmp_path, engine=MOCK, batch={"growsPools": True}, simulated={"profile": linear_profile(tmp_path)}
    )
    with running(spec) as up, batch_job(up.url, tmp_path):
        up.wait_for(lambda: len(up.workers("prefill")) >= 3, 120)


def test_in_one_router_a_live_prompt_passes_shorter_ones_of_a_batch(tmp_path):
    spec = write_spec(
        tmp_path, engine=MOCK, pools={"prefill": {"max": 1}}, simulated={"profile": linear_profile(tmp_path)}
    )
    with running(spec) as up, ThreadPoolExecutor(8) as threads:
        headers = {"x-dynamo-meta-policy-class": "batch"}
        batch = [threads.submit(ask, up.url, fresh_prompt(3000), headers=headers) for _ in range(8)]
        up.wait_for(
            lambda: (
                metric(up.frontend_url(), "dynamo_frontend_router_queue_pending_requests", policy_class="batch") >= 4
            )
        )
        live = ask(up.url, fresh_prompt(4000))
        assert sum(answer.result().ended_s > live.ended_s for answer in batch) >= 2


@pytest.mark.parametrize("top", [{}, {"gateway": {}}], ids=["frontend", "gateway"])
def test_a_misspelt_model_or_an_unserved_route_fails_at_the_first_try(tmp_path, top):
    other = row("embeddings", input="hi").replace("chat/completions", "embeddings")
    (tmp_path / "in.jsonl").write_text(row("good", max_tokens=2) + row("misspelt", model="n") + other)
    with running(write_spec(tmp_path, top, engine=MOCK)) as up:
        up.wait_until_answered("hello")
        run = trimtab(*batch_arguments(up.url, tmp_path), timeout_s=40)
    assert run.returncode == 1 and ids_in(tmp_path / "out.errors.jsonl") == ["embeddings", "misspelt"]
    assert (tmp_path / "out.errors.jsonl").read_text().count("is not served at") == 2
