import json

from tests.support.deployment import trimtab
from tests.support.specs import offline_model, write_spec


def test_check_shows_each_tier_in_bytes_and_tokens(tmp_path):
    spec = write_spec(
        tmp_path, source=offline_model(tmp_path), cache={"cpu": "96Gi", "disk": {"size": "1Ti", "path": "kv"}}
    )
    _, ram, disk = json.loads(trimtab("check", spec, "--json").stdout)["models"]["m"]["pools"]["prefill"]["tiers"]
    assert (ram["bytes"], ram["tokens"], disk["bytes"], disk["tokens"]) == (96 * 2**30, 559_104, 2**40, 5_965_056)
    assert "559,104" in trimtab("check", spec).stdout


def test_a_missing_spec_exits_2_on_standard_error(tmp_path):
    run = trimtab("check", tmp_path / "absent.yaml")
    assert (run.returncode, run.stdout) == (2, "")
    assert "No such file" in run.stderr
