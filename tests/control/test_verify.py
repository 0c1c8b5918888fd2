"""Each check on made-up metrics, in which only one thing is broken. tests/e2e breaks the real things."""

import pytest

from orchestrator.control.verify.checks import findings
from orchestrator.control.verify.evidence import Answer, Differential, Evidence, Token
from tests.support.specs import load_offline

HEALTHY = {
    "received": ("decode", 'vllm:prompt_tokens_by_source_total{source="external_kv_transfer"} 800'),
    "moved": ("decode", "vllm:nixl_bytes_transferred_sum 1.2e8"),
    "reads": ("decode", "vllm:nixl_bytes_transferred_count 3"),
    "took": ("decode", "vllm:nixl_xfer_time_seconds_sum 0.005"),
    "block": ("prefill", 'vllm:cache_config_info{block_size="256"} 1'),
    "overlap": ("frontend", "dynamo_component_router_kv_hit_rate_sum 1.9"),
    "ram": ("cache", "lmcache_mp_lookup_hit_l1_tokens_total 768"),
    "returned": ("cache", "lmcache_mp_lookup_hit_l2_tokens_total 256"),
    "store": ("cache", ""),
}


@pytest.mark.parametrize(
    ("broken", "failing"),
    [
        ({}, []),
        ({"received": 'vllm:prompt_tokens_by_source_total{source="local_compute"} 800'}, ["prefill to decode"]),
        ({"reads": "vllm:nixl_num_failed_transfers_total 3"}, ["prefill to decode"]),
        ({"took": "vllm:nixl_xfer_time_seconds_sum 3"}, ["transfer speed"]),
        ({"block": 'vllm:cache_config_info{block_size="528"} 1'}, ["block size"]),
        ({"overlap": ""}, ["KV routing"]),
        ({"ram": ""}, ["RAM tier"]),
        ({"returned": ""}, ["disk tier"]),
        ({"store": 'trimtab_shared_cache_fault{store="a",cause="timed out"} 1'}, ["shared tier"]),
        ({"elsewhere": None}, ["shared tier"]),
        ({"elsewhere": Answer([Token("c", {"c": -1.0})])}, ["shared tier"]),
        ({"token": Token("c", {"c": -1.0})}, ["same answer"]),
        ({"token": Token("a", {"a": -3.0})}, ["same answer"]),
        ({"token": Token("b", {"b": -1.0, "a": -1.02})}, []),
        ({"choice": Answer([Token("c", {"c": -1.0})])}, ["concurrent answers"]),
        ({"choice": Answer(error="HTTP 500")}, ["concurrent answers"]),
        ({"held": True}, ["leases"]),
        ({"held": None}, []),
        ({"error": "HTTP 503"}, ["answers"]),
    ],
)
def test_a_check_fails_with_a_remedy_when_its_thing_is_broken(tmp_path, broken, failing):
    cache = {"cpu": "200Gi", "disk": {"size": "1Ti", "path": "kv"}, "shared": {"size": "1Ti"}}
    model = load_offline(tmp_path, cache=cache).spec.models["m"]
    before, after = ({kind: {"one": "#\n", "two": "#\n"} for kind, _ in HEALTHY.values()} for _ in range(2))
    for name, (kind, line) in HEALTHY.items():
        after[kind]["one"] += broken.get(name, line) + "\n"
    first = Token("a", {"a": -1.0, "b": -1.01})
    answers = [Answer([first], 800, 0.2, 0.02), Answer([broken.get("token", first)], error=broken.get("error"))]
    differential = Differential([(answers[0], broken.get("choice", answers[0]))], broken.get("held", False))
    found = dict(findings(Evidence(model, before, after, answers, differential, broken.get("elsewhere", answers[0]))))
    assert [name for name, finding in found.items() if finding.verdict == "fail" and finding.remedy] == failing
    assert broken or {finding.verdict for finding in found.values()} == {"pass"}
