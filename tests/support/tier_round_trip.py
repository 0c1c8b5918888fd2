"""Runs in the engine's environment: vLLM's own views of a KV cache go through a real LMCache server and back.

`python tier_round_trip.py MODEL PORT MODULE` prints, as JSON, what became of each layout. MODULE has the connector.
"""

import importlib
import itertools
import json
import sys
import time
import uuid

import torch
from lmcache.integration.vllm.vllm_multi_process_adapter import LoadStoreOp
from lmcache.v1.multiprocess.token_codec import pack_token_ids
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_cache_layout import KVCacheLayout

BLOCK, BLOCKS, LAYERS = 256, 12, ["layers.0", "layers.1"]
SOURCES, TARGETS = [7, 2], [4, 9]
SPECS = {
    "gqa": kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=64, dtype=torch.bfloat16),
    "gqa-fp8": kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=64, dtype=torch.uint8),
    "mla": kv.MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=576, dtype=torch.bfloat16),
}


def outcome(connector_class, vllm_config, spec, layout, page_tokens):
    page = spec.page_size_bytes
    memory = torch.zeros(len(LAYERS) * BLOCKS * page, dtype=torch.int8)
    placement = kv.KVCacheTensor(size=len(memory), layers=LAYERS, layer_stride=BLOCKS * page, block_stride=page)
    config = kv.KVCacheConfig(BLOCKS, [placement], [kv.KVCacheGroupSpec(LAYERS, spec)])
    views = kv.create_kv_cache_views(memory, spec, BLOCKS, layout, placement, kernel_block_size=page_tokens)
    vllm_config.cache_config.kv_cache_layout = layout.name
    worker, scheduler = (
        connector_class(vllm_config, role, config) for role in (KVConnectorRole.WORKER, KVConnectorRole.SCHEDULER)
    )
    try:
        worker.register_kv_caches(dict(zip(LAYERS, views, strict=True)))
        memory.set_(views[0].untyped_storage())  # which LMCache has moved to where its server can reach it
        blocks = memory.random_(-128, 128).view(len(LAYERS), BLOCKS, page)  # by their addresses, not by any view
        expected = blocks.clone()
        expected[:, TARGETS] = blocks[:, SOURCES]
        store_and_load(worker.worker_adapter, scheduler.scheduler_adapter)
    except RuntimeError as refusal:
        return str(refusal)
    finally:
        worker.shutdown()
        scheduler.shutdown()
    others = [block for block in range(BLOCKS) if block not in TARGETS]
    return {
        "is_same": torch.equal(blocks[:, TARGETS], expected[:, TARGETS]),
        "spares_others": torch.equal(blocks[:, others], expected[:, others]),
    }


def store_and_load(worker, scheduler):
    length, salt = len(SOURCES) * BLOCK, uuid.uuid4().hex
    tokens = pack_token_ids(list(range(length)))
    worker.submit_store_request("a", LoadStoreOp(tokens, [SOURCES], 0, length), worker.create_recorded_event(), salt)
    assert worker.store_futures["a"].result(60)
    while not is_found(scheduler, tokens, salt):  # a store is listed a moment after it is done
        scheduler.cleanup_lookup_result(salt)
    loading = LoadStoreOp(tokens, [TARGETS], 0, length)
    worker.submit_retrieve_request(salt, loading, worker.create_recorded_event(), salt)
    assert worker.retrieve_futures[salt][0].result(60)


def is_found(scheduler, tokens, salt):
    scheduler.maybe_submit_lookup_request(salt, tokens, salt)
    while (found := scheduler.check_lookup_result(salt)) is None:
        time.sleep(0.01)
    return found == len(SOURCES) * BLOCK


def main(model, port, module):
    extra = {"lmcache.mp.host": "ipc://@cache", "lmcache.mp.port": int(port)}
    transfer = KVTransferConfig(
        kv_connector="LMCacheMPConnector",
        kv_role="kv_both",
        kv_connector_extra_config=extra | {"lmcache.mp.mp_transfer_mode": "lmcache_driven"},
    )
    vllm_config = VllmConfig(
        model_config=ModelConfig(model, skip_tokenizer_init=True, enforce_eager=True),
        cache_config=CacheConfig(block_size=BLOCK),
        kv_transfer_config=transfer,
    )
    connector_class = importlib.import_module(module).LMCacheMPConnector
    outcomes = {}
    with set_current_vllm_config(vllm_config):
        for name, layout, page_tokens in itertools.product(SPECS, ("LBHNC", "LBNHC"), (BLOCK, 64)):
            case = f"{name} {layout} {page_tokens}"
            outcomes[case] = outcome(connector_class, vllm_config, SPECS[name], KVCacheLayout[layout], page_tokens)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
