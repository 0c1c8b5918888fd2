"""Every alert, under Prometheus's own evaluator: it fires when it should, and is quiet when it should be."""

import subprocess
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.cluster

RULES = Path("helm/trimtab/files/alerts.yaml").read_text().replace("OURS", 'job="ours"')
READY, DESIRED = (f'trimtab_pool_workers model="m",role="decode",state="{state}"' for state in ("ready", "desired"))
ESTIMATE, TARGET = 'trimtab_attainment_estimate model="m"', {'trimtab_attainment_target model="m"': "0.95x200"}


def reason(name):
    return f'trimtab_pool_reason model="m",role="decode",reason="{name}"'


# The alert, its series with a value a minute, and whether it fires at each of some minutes.
CASES = [
    ("NoLeader", {"trimtab_leader": "1x9 0x9"}, {9: False, 11: False, 13: True}),
    ("SpecRefused", {"trimtab_spec_refused": "0 1 0"}, {0: False, 1: True, 2: False}),
    ("TargetsMissed", {ESTIMATE: "1x19 0.9x29 1x30"} | TARGET, {19: False, 25: False, 31: True, 49: True, 54: False}),
    ("TargetsMissed", {ESTIMATE: "1x19 0 0 1x40"} | TARGET, dict.fromkeys(range(60), False)),
    ("TargetsMissed", TARGET, {30: False}),
    ("RequestsFailing", {'trimtab_requests_failing model="m"': "0 1 0 1x5 0"}, {1: False, 4: False, 5: True, 9: False}),
    ("GatewayFault", {"trimtab_gateway_faults": "0 0 1 1 0"}, {1: False, 3: True, 4: False}),
    ("SharedCacheOut", {'trimtab_shared_cache_out model="m"': "0 1 0 1x5 0"}, {1: False, 6: True, 9: False}),
    ("PoolHeld", {reason("at max"): "1x20"}, {5: False, 11: True}),
    ("PoolHeld", {reason("steady"): "1x20"}, {20: False}),
    ("PoolEmpty", {READY: "1 0x20", DESIRED: "1x21"}, {3: False, 7: True}),
    ("PoolEmpty", {READY: "0x60", DESIRED: "0x60"}, {60: False}),
    ("Problem", {"trimtab_problems": "1x5 0 2x20"}, {5: False, 20: False, 23: True}),
    ("UpgradeFailed", {'trimtab_upgrade_failed model="m"': "0 1 0"}, {0: False, 1: True, 2: False}),
    ("UpgradeStuck", {'trimtab_revisions model="m"': "2x130 1"}, {60: False, 125: True, 131: False}),
]


def test_every_alert_is_seen_both_firing_and_quiet():
    names = {rule["alert"].removeprefix("Trimtab") for rule in yaml.safe_load(RULES)["groups"][0]["rules"]}
    for state in (True, False):
        assert {name for name, _, expected in CASES if state in expected.values()} == names


@pytest.mark.parametrize(("name", "series", "expected"), CASES)
def test_an_alert_fires_only_when_it_should(tmp_path, name, series, expected):
    def selector(text):
        metric, _, labels = text.partition(" ")
        return f'{metric}{{job="ours",{labels}}}'

    count = f'count(ALERTS{{alertname="Trimtab{name}",alertstate="firing"}}) or vector(0)'
    test = {
        "interval": "1m",
        "input_series": [{"series": selector(text), "values": values} for text, values in series.items()],
        "promql_expr_test": [
            {"expr": count, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": int(fires)}]}
            for minute, fires in expected.items()
        ],
    }
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    run = subprocess.run(["promtool", "test", "rules", "test.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
