"""Makes an image its content: the first worker of a request fetches each URL once, and every later step gets the bytes.

Left alone, Dynamo's loaders, its encode workers and vLLM all keep what a URL once showed, and each pool fetches anew.
"""

import asyncio
import base64
from collections.abc import Callable
from typing import Any

from dynamo.common.http import fetch_bytes
from dynamo.common.http.media_reference import max_media_bytes
from dynamo.common.http.url_validator import UrlValidationPolicy, validate_media_url
from dynamo.llm.exceptions import InvalidArgument

Request = dict[str, Any]
Fetched = dict[str, str]  # a `data:` URL for each URL
FETCHED = "trimtab_media"  # in what prefill hands to decode
# The loaders tell the format by the bytes, and need only the kind.
_TYPES = {"image": "image/png", "video": "video/mp4", "audio": "audio/wav"}
_FRONTENDS_KEYS = ("mm_hashes", "mm_hashes_by_modality")  # of the URLs, which vLLM would take for its cache keys
_TIMEOUT_S, _MAX_BYTES = 30, 512 * 2**20  # all of a request's, which must fit in one of Dynamo's messages


async def fetch_media(request: Request, limit_of: Callable[[str], int]) -> Fetched:
    """Items beyond the limit of their kind are left, since the request will be refused."""
    handed_over = ((request.get("prefill_result") or {}).get("disaggregated_params") or {}).get(FETCHED)
    if handed_over:
        return dict(handed_over)
    wanted: dict[str, tuple[str, int]] = {}
    for key, items in (request.get("multi_modal_data") or {}).items():
        kind = key.removesuffix("_url")
        remote = [(item["Url"], number) for number, item in enumerate(items, 1) if _is_remote(item)]
        for url, number in remote[: limit_of(kind)]:
            wanted.setdefault(url, (kind, number))
    contents = await asyncio.gather(*(_fetch(url, *place) for url, place in wanted.items()))
    if sum(map(len, contents)) > _MAX_BYTES:
        raise InvalidArgument(f"The request's images may have at most {_MAX_BYTES * 3 // 4 // 2**20} MiB together.")
    return dict(zip(wanted, contents, strict=True))


def by_content(request: Request, fetched: Fetched) -> Request:
    media = {
        key: [{"Url": fetched.get(item["Url"], item["Url"])} if _is_remote(item) else item for item in items]
        for key, items in request["multi_modal_data"].items()
    }
    extra = {key: value for key, value in (request.get("extra_args") or {}).items() if key not in _FRONTENDS_KEYS}
    # A client's own ids would become cache keys too, and so give it the KV of another's image.
    return request | {"multi_modal_data": media, "extra_args": extra, "multi_modal_uuids": None}


def _is_remote(item: dict[str, Any]) -> bool:
    return str(item.get("Url"))[:8].lower().startswith(("http:", "https:"))


async def _fetch(url: str, kind: str, number: int) -> str:
    policy = UrlValidationPolicy.from_env()
    try:
        allowed = await validate_media_url(url, policy)
        content = await fetch_bytes(allowed, _TIMEOUT_S, policy=policy, max_bytes=max_media_bytes())
    except Exception as error:  # the loader's errors have no common base
        raise InvalidArgument(f"{kind} {number}: {str(error)[:300]}") from None
    return f"data:{_TYPES[kind]};base64,{base64.b64encode(content).decode()}"
