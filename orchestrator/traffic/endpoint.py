"""How to address an OpenAI-compatible endpoint."""

import os
import resource
from urllib.parse import urlsplit

from orchestrator.errors import InputError


def api_root(url: str) -> str:
    """Takes the address with or without its scheme, `/v1` and `/chat/completions`."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InputError(f"{url!r:.80} is not an address; write it like http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"


def api_headers() -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}


def allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
