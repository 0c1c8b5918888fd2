"""What only GPUs can show, on one of them. The real engine's other tests keep the sizes and types of the CPU."""

import pytest

from tests.support import gpus
from tests.support.client import ask
from tests.support.deployment import running, trimtab
from tests.support.load import errors, load
from tests.support.roles import POOLS, change_to
from tests.support.specs import write_spec

pytestmark = [pytest.mark.gpu_engine, pytest.mark.timeout(1800)]


def test_doctor_finds_no_fault():
    run = trimtab("doctor", timeout_s=1500)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout


def test_a_worker_with_the_default_settings_samples_and_uses_both_cache_tiers(tmp_path):
    cache = {"cpu": "1Gi", "disk": {"size": "2Gi", "path": "kv"}}
    spec = write_spec(tmp_path, engine={"kind": "gpu"}, pools={"aggregated": {"max": 1}}, cache=cache)
    with running(spec) as up:
        assert "Paris" in ask(up.url, "What is the capital of France?", 20, temperature=0.1, top_p=0.5, top_k=2).text
        verdicts = up.verify()
    assert "fail" not in verdicts.values() and verdicts["RAM tier"] == verdicts["disk tier"] == "pass"


def test_a_worker_with_the_default_cuda_graphs_and_memory_serves_both_roles(tmp_path):
    gpus.skip_without(3)
    question = "What is the capital of France?"
    with running(write_spec(tmp_path, engine={"kind": "gpu"}, roleChange=True, pools=POOLS)) as up:
        with load(up.url, 20, prompt_tokens=4000, answer_tokens=300) as outcomes:
            for role in ("decode", "prefill") * 2:
                change_to(up, role)
                assert "Paris" in ask(up.url, question, 20).text
        assert not errors(outcomes)
