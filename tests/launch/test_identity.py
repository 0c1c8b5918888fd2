"""What restarts workers, and what drops their stored KV."""

import json
from typing import get_args

import pytest
from pydantic import BaseModel

from orchestrator.backends.kubernetes import changes
from orchestrator.launch.identity import MOCK_REVISION_KEYS, POD_REVISION_KEYS, POOL_REVISION_KEYS, REVISION_KEYS
from orchestrator.spec.model import Model, Pool, Spec
from orchestrator.worker.lifecycle import Settings
from tests.support.deployment import trimtab
from tests.support.specs import model_section, offline_model, write_spec

# A new key goes here, or into a list of the source.
ELSEWHERE_IN_A_REVISION = {"engine.image", "router.local_prefill", "pools", "cache.shared.shards", "role_change"}
NOT_IN_A_REVISION = {
    *("targets.ttft", "targets.itl", "targets.attainment", "weight", "idle_after", "wake_timeout", "schedule"),
    *("engine.drain_timeout", "engine.step_timeout", "router.queue", "router.max_waiting", "router.migration_limit"),
    *("cache.disk.retention", "cache.disk.volume", "cache.disk.storage_class", "batch.grows_pools"),
    *("cache.shared.size", "cache.shared.retention", "simulated.shared_cache_gb_per_s"),
}
NOT_IN_A_POOLS_REVISION = {
    *("min", "max", "initial", "memory", "shared_memory", "pod.patch", "pod.tolerations", "pod.priority_class_name"),
    *("pod.annotations", "pod.resources", "pod.lock_memory", "pod.sidecars"),
}
DISK = {"size": "1Ti", "path": "/kv", "volume": "hostPath"}
EVERY_PART = {"prefill", "decode", "frontend"}


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)] if name not in ("pools", "schedule") else []
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        yield from keys_of(inner, f"{prefix}{name}.") if inner else [prefix + name]


def test_someone_has_decided_for_every_key_whether_it_makes_a_revision():
    assert set(keys_of(Model)) == {*REVISION_KEYS, *MOCK_REVISION_KEYS, *ELSEWHERE_IN_A_REVISION, *NOT_IN_A_REVISION}
    in_pods = (f"pod.{key}" for key in POD_REVISION_KEYS)
    assert set(keys_of(Pool)) == {*POOL_REVISION_KEYS, "nodes", "pipeline_parallel", *in_pods, *NOT_IN_A_POOLS_REVISION}


def spec_with(top=None, disk=None, **keys):
    cache = {"cpu": "96Gi", "disk": DISK | (disk or {})}
    return Spec.model_validate({"models": {"m": model_section(cache=cache, **keys)}} | (top or {}))


def with_env(name):
    return {"patch": {"spec": {"containers": [{"name": "main", "env": [{"name": name, "value": "1"}]}]}}}


@pytest.mark.parametrize(
    ("change", "parts", "drops_disk"),
    [
        ({"engine": {"stepTimeout": "9m", "drainTimeout": "1m"}}, set(), False),
        ({"top": {"kubernetes": {"startupTimeout": "2h", "imagePullSecrets": ["pull"]}}}, set(), False),
        ({"disk": {"retention": "1h"}, "pools": {"decode": {"max": 3}}, "simulated": {"gpu": "h100"}}, set(), False),
        ({"pools": {"decode": {"pod": {"annotations": {"a": "b"}}}}}, {"decode"}, False),
        ({"pools": {"prefill": {"pod": {"resources": {"cpu": "8"}}}}}, {"prefill"}, False),
        ({"router": {"maxWaiting": 9}}, {"frontend"}, False),
        ({"top": {"gateway": {"image": "envoy:next"}}}, {"gateway"}, False),
        ({"pools": {"decode": {"pod": with_env("VLLM_X")}}}, EVERY_PART, False),
        (
            {"engine": {"env": {"HF_TOKEN": "x"}, "args": ["--max-num-seqs", "9"], "maxModelLen": 999}},
            EVERY_PART,
            False,
        ),
        ({"engine": {"kvCacheDtype": "fp8"}}, EVERY_PART, True),
        ({"engine": {"args": ["--max-num-seqs=9", "--quantization=fp8"]}}, EVERY_PART, True),
        ({"engine": {"env": {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}}}, EVERY_PART, True),
        ({"pools": {"prefill": {"gpus": 2}}}, EVERY_PART, True),
    ],
)
def test_only_what_must_restart_does_and_a_disk_tier_is_dropped_only_for_other_kv(change, parts, drops_disk):
    old, new = spec_with(), spec_with(**change)
    restarts = list(changes.restarts(old, new))
    assert {restart.part for restart in restarts} == parts
    assert ("disk" in {drop.tier for drop in changes.drops(old, new, restarts)}) == drops_disk


def test_check_says_what_an_upgrade_would_do(tmp_path):
    keys = {"source": offline_model(tmp_path), "cache": {"cpu": "96Gi", "disk": DISK}}
    old = write_spec(tmp_path, **keys).rename(tmp_path / "old.yaml")
    said = trimtab("check", write_spec(tmp_path, engine={"stepTimeout": "1m"}, **keys), "--against", old).stdout
    assert "Nothing restarts." in said and "No cache is dropped." in said
    new = write_spec(tmp_path, engine={"blockSize": 128}, **keys)
    found = json.loads(trimtab("check", new, "--against", old, "--json").stdout)
    assert {"model": "m", "part": "decode", "cause": "a new revision, for engine.blockSize"} in found["restarts"]
    assert [drop["tier"] for drop in found["drops"]] == ["engine", "RAM", "disk"]


def test_a_running_process_takes_up_new_settings_and_keeps_its_own_without_any(tmp_path):
    settings = Settings(600, 300, 60, tmp_path / "settings")
    assert settings.now() == settings
    settings.file.write_text('{"step_s": 7, "retention_s": null}')
    assert (settings.now().drain_s, settings.now().step_s, settings.now().retention_s) == (600, 7, None)
