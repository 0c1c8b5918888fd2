"""Loads a model's LoRA adapters into this worker. The router sends it an adapter's requests only after that."""

import hashlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from orchestrator.sources.resolve import fetch

DIGESTS = "TRIMTAB_ADAPTER_DIGESTS"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what vLLM can be set to
_POLL_S = 0.2
awaited_loads: list[object] = []  # the only requests to load one that the worker obeys
_folders: dict[str, Path] = {}
_open = build_opener(ProxyHandler({})).open


def prepare(sources: Mapping[str, str]) -> list[str]:
    """Returns arguments for vLLM."""
    _folders.update(folders := {name: fetch(source) for name, source in sources.items()})
    rank = max(json.loads((folder / _CONFIG).read_bytes())["r"] for folder in folders.values())
    digests = {
        name: hashlib.sha256((f / _CONFIG).read_bytes() + (f / _WEIGHTS).read_bytes()).hexdigest()
        for name, f in folders.items()
    }
    os.environ[DIGESTS] = json.dumps(digests)
    return [
        "--enable-lora",
        f"--max-loras={len(folders)}",
        f"--max-lora-rank={next((r for r in _RANKS if r >= rank), rank)}",
    ]


def load_when_ready(worker_url: str) -> None:
    threading.Thread(target=_load, args=(_folders, worker_url), daemon=True).start()


def _load(folders: Mapping[str, Path], url: str) -> None:
    while not _is_ready(url):
        time.sleep(_POLL_S)
    for name, folder in folders.items():
        awaited_loads.append(request := {"lora_name": name, "source": {"uri": f"file://{folder}"}})
        body = json.dumps(request).encode()
        try:
            answer = json.load(_open(Request(f"{url}/v1/loras", body, {"Content-Type": "application/json"})))
        except OSError as error:
            answer = {"message": f"{error}; the lines above say why"}
        awaited_loads.clear()
        if answer.get("status") != "success":
            print(f"RuntimeError: cannot load the adapter {name}: {answer.get('message')}", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGTERM)
            return


def _is_ready(url: str) -> bool:
    with suppress(OSError), _open(f"{url}/health", timeout=5):
        return True
    return False
