"""LMCache's connector, changed so that a hit is the KV that was stored.

Left alone, it serves an adapter the base model's KV, and it copies the wrong memory when the attention backend splits
a block into pages. vLLM imports this module by name. The parts that it changes are private.
"""

import hashlib
import json
import os
import time
import uuid
from dataclasses import replace
from typing import Any

from lmcache.integration.vllm import lmcache_mp_connector as upstream
from lmcache.integration.vllm.vllm_multi_process_adapter import LoadStoreOp
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from .adapters import DIGESTS
from .handoff.leases import UNSPENT
from .kv_blocks import BlockIds, check_round_trip, whole_blocks

_TIMEOUT_S, _POLL_S = 60, 0.05
_digests = json.loads(os.environ.get(DIGESTS, "{}"))
_track, _model_name = upstream.LMCacheMPRequestTracker.__init__, upstream.get_dcp_decorated_model_name


def _short(text: str) -> str:
    """A key becomes a file's name. With a model's whole path it can pass 255 bytes, and is then silently not stored."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _track_salted(tracker: Any, request: Any, *arguments: Any, **options: Any) -> None:
    _track(tracker, request, *arguments, **options)
    adapter = request.lora_request and request.lora_request.lora_name
    if adapter or tracker.cache_salt:
        identity = json.dumps([tracker.cache_salt, adapter, _digests.get(adapter)])
        tracker.cache_salt = _short(identity)


upstream.LMCacheMPRequestTracker.__init__ = _track_salted
upstream.get_dcp_decorated_model_name = lambda *arguments: _short(_model_name(*arguments))


class LMCacheMPConnector(upstream.LMCacheMPConnector):  # type: ignore[misc]
    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """A worker that can change its role has tiers on decode too. There, prefill has more of a prompt than they."""
        tokens, is_loaded_later = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return (0, False) if tokens and (request.kv_transfer_params or {}).get(UNSPENT) else (tokens, is_loaded_later)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._kv_cache_config
        joined = {name: whole_blocks(pages, config.num_blocks) for name, pages in kv_caches.items()}
        super().register_kv_caches(joined)
        for name, pages in kv_caches.items():
            # On the CPU, LMCache has moved the views that it was given into shared memory. vLLM's must follow.
            if pages.data_ptr() != joined[name].data_ptr():
                pages.set_(joined[name].untyped_storage(), pages.storage_offset(), pages.shape, pages.stride())
        groups = [[kv_caches[name] for name in group.layer_names] for group in config.kv_cache_groups]
        probe = _Probe(self.worker_adapter)
        check_round_trip(groups, config.num_blocks, self.worker_adapter.blocks_in_chunk, probe.store, probe.load)


class _Probe:
    """One chunk in the tiers, under a key that no request and no other rank has."""

    def __init__(self, adapter: Any) -> None:
        tokens, name = adapter.lmcache_tokens_per_chunk, uuid.uuid4().hex
        key = adapter._create_key(pack_token_ids([0] * tokens), 0, tokens, request_id=name, cache_salt=name)
        self._adapter, self._key = adapter, replace(key, num_kv_readers=1)

    def store(self, block_ids: BlockIds) -> None:
        if not self._copy(self._adapter.transfer_ctx.submit_store, block_ids):
            raise RuntimeError("the cache tier did not store a block; see that cache.cpu holds one")

    def load(self, block_ids: BlockIds) -> None:
        deadline_s = time.monotonic() + _TIMEOUT_S
        while not self._look_up() and time.monotonic() < deadline_s:  # a store is listed a moment after it is done
            time.sleep(_POLL_S)
        if not self._copy(self._adapter.transfer_ctx.submit_retrieve, block_ids):
            raise RuntimeError("the cache tier did not give back a block that it had just stored")
        self._adapter.req_client.end_session(self._key.request_id)

    def _look_up(self) -> bool:
        """A hit also takes the lock that a load needs."""
        server = self._adapter.req_client
        server.lookup(self._key, 1).result(_TIMEOUT_S)
        return bool(server.wait_prefetch_status(self._key.request_id, _TIMEOUT_S).result(2 * _TIMEOUT_S))

    def _copy(self, submit: Any, block_ids: BlockIds) -> bool:
        adapter, key = self._adapter, self._key
        blocks = adapter._block_ids_per_group(LoadStoreOp(key.token_bytes, block_ids))
        ready = adapter.create_recorded_event()
        copying = submit(key.request_id, key, adapter.kv_caches, blocks, ready, adapter.blocks_in_chunk)
        return bool(copying.result(timeout=_TIMEOUT_S))
