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

import httpx

from .download import download

DIGESTS = "TRIMTAB_ADAPTER_DIGESTS"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what vLLM can be set to
_POLL_S = 0.2


def prepare(sources: Mapping[str, str], worker_url: str) -> list[str]:
    """Returns arguments for vLLM, and loads the adapters once it runs."""
    folders = {
        name: Path(source if source.startswith("/") else download(source, with_weights=True))
        for name, source in sources.items()
    }
    rank = max(json.loads((folder / _CONFIG).read_bytes())["r"] for folder in folders.values())
    digests = {
        name: hashlib.sha256((f / _CONFIG).read_bytes() + (f / _WEIGHTS).read_bytes()).hexdigest()
        for name, f in folders.items()
    }
    os.environ[DIGESTS] = json.dumps(digests)
    threading.Thread(target=_load_when_ready, args=(folders, worker_url), daemon=True).start()
    return [
        "--enable-lora",
        f"--max-loras={len(folders)}",
        f"--max-lora-rank={next((r for r in _RANKS if r >= rank), rank)}",
    ]


def _load_when_ready(folders: Mapping[str, Path], url: str) -> None:
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as worker:
        while not _is_ready(worker):
            time.sleep(_POLL_S)
        for name, folder in folders.items():
            answer = worker.post("/v1/loras", json={"lora_name": name, "source": {"uri": f"file://{folder}"}})
            if answer.is_error or answer.json().get("status") != "success":
                print(f"RuntimeError: cannot load the adapter {name}: {answer.text}", file=sys.stderr)
                os.kill(os.getpid(), signal.SIGTERM)
                return


def _is_ready(worker: httpx.Client) -> bool:
    with suppress(httpx.HTTPError):
        return worker.get("/health").is_success
    return False
