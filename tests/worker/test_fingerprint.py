import os
import random
import shutil

import pytest

from orchestrator.worker.kv_identity import shared_kv_identity, stored_kv_identity, weights_digest


def write_weights(folder, seed):
    (folder / "model.safetensors").write_bytes(b"the same header" * 1000 + random.Random(seed).randbytes(2**21))
    os.utime(folder / "model.safetensors", (0, 0))  # as in an image


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    write_weights(tmp_path / "model", 0)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "change", [lambda model: write_weights(model, 1), lambda model: (model / "config.json").write_text("[]")]
)
def test_new_files_in_the_same_folder_pair_with_no_old_worker_and_get_a_new_cache(model, change):
    digest, identity = weights_digest(model), stored_kv_identity("layout", model)
    change(model)
    assert weights_digest(model) != digest and stored_kv_identity("layout", model) != identity


def test_a_change_that_the_samples_miss_still_gets_a_new_cache(model):
    digest, identity = weights_digest(model), stored_kv_identity("layout", model)
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(10_000)
        weights.write(b"?")
    assert weights_digest(model) == digest and stored_kv_identity("layout", model) != identity


def test_copies_of_a_folder_pair_and_downloads_of_a_commit_share_a_cache(model, tmp_path):
    one, other = (shutil.copytree(model, tmp_path / pod / "snapshots/abc", copy_function=shutil.copy) for pod in "ab")
    os.utime(other / "config.json", (1, 1))
    assert weights_digest(one) == weights_digest(model)
    assert stored_kv_identity("layout", one) == stored_kv_identity("layout", other) != stored_kv_identity("other", one)


def test_another_version_of_a_package_gets_a_new_cache(model, tmp_path, monkeypatch):
    def with_vllm(version):
        (tmp_path / "site/vllm-0.dist-info").mkdir(parents=True, exist_ok=True)
        (tmp_path / "site/vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        return stored_kv_identity("layout", model)

    monkeypatch.syspath_prepend(tmp_path / "site")
    assert with_vllm("1") == with_vllm("1") != with_vllm("2")


def test_shared_kv_goes_by_every_byte_of_the_weights_and_not_by_where_or_when_they_were_written(tmp_path):
    def identity(name, weights, layout="layout", gpus=("H100",)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        return shared_kv_identity(layout, tmp_path / name, gpus)

    weights = bytes(4_000_000)
    edited = weights[:5000] + b"1" + weights[5001:]  # between the samples that `weights_digest` takes
    assert identity("one", weights) == identity("copy", weights)
    others = identity("edited", edited), identity("a", weights, "other"), identity("b", weights, gpus=["L40S"])
    assert len({identity("again", weights), *others}) == 4
