"""The requests whose clients have left. Dynamo's router still sends each to a prefill worker, when its turn comes."""

from collections import OrderedDict
from typing import Any

from orchestrator.shared.worker_api import KEY_LENGTH

_MAX_KEPT = 100_000


class Abandoned:
    def __init__(self) -> None:
        self._keys = OrderedDict[str, None]()

    async def add(self, body: dict[str, Any]) -> dict[str, Any]:
        self._keys.update(dict.fromkeys(body["keys"]))
        while len(self._keys) > _MAX_KEPT:
            self._keys.popitem(last=False)
        return {"status": "ok"}

    def __contains__(self, request_id: str) -> bool:
        return request_id[:KEY_LENGTH] in self._keys
