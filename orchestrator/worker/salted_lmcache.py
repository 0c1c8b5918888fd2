"""LMCache's connector, with keys that cover the LoRA adapter. Left alone, it serves an adapter the base model's KV.

vLLM imports this module by name. The parts that it changes are private.
"""

import hashlib
import json
import os
from typing import Any

from lmcache.integration.vllm import lmcache_mp_connector as upstream

from .adapters import DIGESTS

LMCacheMPConnector = upstream.LMCacheMPConnector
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
