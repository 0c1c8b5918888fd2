import pytest

from orchestrator.errors import InputError
from orchestrator.pools import Role
from orchestrator.sizing.memory import offload_tiers, tier_sizes, worker_memory
from orchestrator.spec.load import load_spec
from orchestrator.spec.units import GIB
from tests.support.specs import load_offline, write_spec

DISK = {"size": "1Ti", "path": "/mnt/nvme"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"top": {"gpuBudget": 3}, "pools": {"prefill": {"gpus": 2}, "decode": {"min": 2}}}, "minimums need 4 GPUs"),
        ({"pools": {"decode": {"min": 5, "max": 2}}}, r"min \(5\) is above max \(2\)"),
        ({"pools": {"decode": {"gpus": 3}}}, "must divide the model's 32 attention heads"),
        ({"pools": {"decode": {"args": ["--block-size=16"]}}}, "share one block size"),
        ({"pools": {"decode": {"args": ["--block_s", "16"]}}}, "share one block size"),
        ({"engine": {"env": {"PYTHONHASHSEED": 7}}}, "hash prefixes alike"),
        ({"engine": {"args": ["--prefix-caching-hash-algo=xxhash"]}}, "hash prefixes alike"),
        ({"pools": {"decode": {"env": {"VLLM_KV_CACHE_LAYOUT": "NHD"}}}}, "different KV layouts"),
        ({"cache": {"cpu": "96Gi"}, "pools": {"prefill": {"memory": "100Gi"}}}, "96 GiB for the RAM tier"),
        ({"pools": {"decode": {"sharedMemory": "64Mi"}}}, "/dev/shm"),
        ({"cache": {"cpu": 96}}, "give a unit"),
        ({"engine": {"maxModelLen": 100_000}}, "at most 40,960 tokens"),
        ({"engine": {"kind": "cpu", "blockSize": 16}}, "multiple of 32"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load_offline(tmp_path, **keys)


def test_a_ram_tier_smaller_than_the_gpu_cache_gets_a_warning(tmp_path):
    (remark,) = load_offline(tmp_path, cache={"cpu": "8Gi"}).remarks
    assert "warning" in remark and "the RAM tier keeps 46,592 tokens" in remark
    assert load_offline(tmp_path, cache={"cpu": "200Gi"}).remarks == []


def test_compression_is_called_lossy(tmp_path):
    (remark,) = load_offline(tmp_path, cache={"cpu": "200Gi", "disk": DISK | {"compression": "FP8"}}).remarks
    assert "lossy" in remark


def test_the_ram_tier_is_per_worker_whatever_its_gpus(tmp_path):
    checked = load_offline(tmp_path, cache={"cpu": "400Gi"}, pools={"prefill": {"gpus": 4}})
    model, shape = checked.spec.models["m"], checked.shapes["m"]
    assert tier_sizes(model, Role.PREFILL, shape)[1].bytes == 400 * GIB
    assert 400 * GIB < worker_memory(model, Role.PREFILL) < 440 * GIB
    assert worker_memory(model, Role.DECODE) < 16 * GIB


def test_the_disk_tier_asks_for_more_storage_than_its_cap(tmp_path):
    tiers = offload_tiers(load_offline(tmp_path, cache={"cpu": "200Gi", "disk": DISK}).spec.models["m"], Role.PREFILL)
    assert tiers.storage_bytes > tiers.disk_bytes == 2**40


def test_checks_that_need_an_unreachable_model_are_skipped_with_a_note(tmp_path):
    (remark,) = load_spec(write_spec(tmp_path, source="./absent", cache={"cpu": "1Gi"})).remarks
    assert remark.startswith("note") and "skipped" in remark
