"""Under --gpu-engine, each spec of the cpu engine runs on GPUs, with the small sizes that its tests count on."""

import pytest
import yaml

from orchestrator.backends.local.host import find_gpus
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.load import load_spec

in_use = []


def take_over():
    in_use[:] = find_gpus()
    if not in_use:
        raise pytest.UsageError("--gpu-engine needs an NVIDIA GPU, and nvidia-smi shows none. Try --cpu-engine.")


def skip_without(count):
    if count > len(in_use):
        pytest.skip(f"needs {count} GPUs, and this machine has {len(in_use)}")


def move_to_gpus(spec):
    """The file of the same spec on the gpu engine, or None if it has no model on the cpu engine."""
    document, models = yaml.safe_load(spec.read_text()), load_spec(spec).spec.models
    on_cpu = {name: model for name, model in models.items() if model.engine.kind is EngineKind.CPU}
    if not on_cpu:
        return None
    skip_without(sum(pool.initial_size * pool.gpus for m in on_cpu.values() for pool in m.pools.by_role().values()))
    for name, model in on_cpu.items():
        section, engine = document["models"][name], model.engine
        section["engine"] |= {
            "kind": "gpu",
            "blockSize": engine.block_size,
            "maxModelLen": engine.max_model_len,
            "dtype": engine.dtype,
            "kvCacheSize": engine.kv_cache_size,
            "args": ["--max-num-seqs=4", *engine.args],
        }
        given = section.get("pools", {})
        section["pools"] = {
            str(role): {"max": pool.max} | given.get(role, {}) for role, pool in model.pools.by_role().items()
        }
        section["vision"] = {"splitImages": False} | section.get("vision", {})
    moved = spec.with_suffix(".gpu.yaml")
    moved.write_text(yaml.safe_dump(document, sort_keys=False))
    return moved
