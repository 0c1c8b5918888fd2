"""Answers Envoy's external authorization calls, which it makes only for a model that is idle."""

from typing import Any

import grpc
from envoy.service.auth.v3 import external_auth_pb2
from google.protobuf.json_format import ParseDict

from orchestrator.gateway.waking import Waker

_RETRY_AFTER_S = 30


class Admission:
    def __init__(self, waker: Waker) -> None:
        self._waker = waker

    async def Check(self, request: Any, _: Any) -> Any:
        about = request.attributes.context_extensions
        if await self._waker.admit(about["model"], float(about["timeout_s"])):
            return external_auth_pb2.CheckResponse()
        refusal = {
            "status": {"code": 503},
            "headers": [{"header": {"key": "retry-after", "value": str(_RETRY_AFTER_S)}}],
            "body": f"This model was idle, and has not started within {float(about['timeout_s']):g} s. Try again.",
        }
        fields = {"status": {"code": grpc.StatusCode.UNAVAILABLE.value[0]}, "denied_response": refusal}
        return ParseDict(fields, external_auth_pb2.CheckResponse())
