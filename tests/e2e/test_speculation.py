"""N-gram speculation in real vLLM, through separate pools."""

import json

import pytest
import yaml

from orchestrator.control.api.client import ControlClient
from orchestrator.signals.worker_metrics import FAILED_READS, READS
from tests.support.client import ask, metric
from tests.support.deployment import running, trimtab
from tests.support.specs import QUICK_CPU, model_section, write_spec

pytestmark = [pytest.mark.cpu_engine, pytest.mark.cpu_only, pytest.mark.timeout(1200)]
PROMPTS = (
    "Repeat this five times: the quick brown fox jumps over the lazy dog, and then runs far away into the dark wood.",
    "Copy this list exactly: apples, pears, plums, cherries, grapes, lemons, melons, peaches, figs, dates and limes.",
    "What is the capital of France, and what is it known for?",
)


def test_it_gives_the_same_greedy_answers_and_status_shows_how_many_drafts_are_accepted(tmp_path):
    split = {"prefill": {"max": 1}, "decode": {"max": 1}}
    spec = write_spec(tmp_path, engine=QUICK_CPU, pools=split, speculation={"method": "ngram", "tokens": 3})
    document = yaml.safe_load(spec.read_text())
    document["models"]["plain"] = model_section(engine=QUICK_CPU, pools={"aggregated": {"max": 1}})
    spec.write_text(yaml.safe_dump(document))
    with running(spec) as up:
        for prompt in PROMPTS:
            drafted, plain = (ask(up.url, prompt, 48, model=model) for model in ("m", "plain"))
            assert drafted.text == plain.text and drafted.usage["completion_tokens"] == 48
        (decode,) = map(up.port_url, up.workers("decode"))
        assert metric(decode, READS) and not metric(decode, FAILED_READS)
        status = json.loads(trimtab("status", "--json", "--controller", up.controller).stdout)["models"]
        assert 0 < status["m"]["acceptance_rate"] < 1 and "acceptance_rate" not in status["plain"]
        assert "of drafted tokens accepted" in trimtab("status", "--controller", up.controller).stdout
        rates = ControlClient(up.controller).call("GetTimings", model="m")["accept_rates"]
        assert len(rates) == 3 and all(0 < rate <= 1 for rate in rates)
