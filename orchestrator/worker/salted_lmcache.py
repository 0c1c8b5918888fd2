"""LMCache's connector, with keys that cover the LoRA adapter. Left alone, it serves an adapter the base model's KV.

vLLM imports this module by name. The tracker that it changes is private.
"""

import hashlib
import json
import os
from typing import Any

from lmcache.integration.vllm import lmcache_mp_connector as upstream

from .adapters import DIGESTS

LMCacheMPConnector = upstream.LMCacheMPConnector
_digests = json.loads(os.environ.get(DIGESTS, "{}"))
_track = upstream.LMCacheMPRequestTracker.__init__


def _track_salted(tracker: Any, request: Any, *arguments: Any, **options: Any) -> None:
    _track(tracker, request, *arguments, **options)
    adapter = request.lora_request and request.lora_request.lora_name
    if adapter or tracker.cache_salt:  # hashed, also because the salt becomes part of a file's name
        identity = json.dumps([tracker.cache_salt, adapter, _digests.get(adapter)])
        tracker.cache_salt = hashlib.sha256(identity.encode()).hexdigest()[:32]


upstream.LMCacheMPRequestTracker.__init__ = _track_salted
