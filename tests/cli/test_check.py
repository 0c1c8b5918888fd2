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


def test_check_sizes_a_named_gpu_without_the_timings_extra(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['aiconfigurator_core'] = None")
    pools = {"prefill": {"gpu": "L40S", "gpus": 2}}
    spec = write_spec(tmp_path, source=offline_model(tmp_path), pools=pools)
    run = trimtab("check", spec, "--json", env={"PYTHONPATH": str(tmp_path)})
    prefill, decode = json.loads(run.stdout)["models"]["m"]["pools"].values()
    assert (prefill["gpu"], decode["gpu"]) == ("l40s", None)
    assert 2 * prefill["weight_bytes_per_gpu"] == decode["weight_bytes_per_gpu"] == 16_380_854_272
    assert "assuming GPUs of 80 GB" in trimtab("check", spec).stdout
