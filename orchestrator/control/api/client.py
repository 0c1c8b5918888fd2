"""Calls a running controller."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from orchestrator.control.api import control_pb2, control_pb2_grpc
from orchestrator.errors import InputError, TrimtabError

QUERY_TIMEOUT_S = 120  # for a call that reads the database
_REQUESTS = {
    method.name: getattr(control_pb2, method.input_type.name)
    for method in control_pb2.DESCRIPTOR.services_by_name["Control"].methods
}


@dataclass(frozen=True)
class ControlClient:
    address: str
    certificate_authority: Path | None = None

    def call(self, method: str, timeout_s: float = 20, **fields: Any) -> dict[str, Any]:
        token = os.environ.get("TRIMTAB_TOKEN", "").strip()
        try:
            request = _REQUESTS[method](**fields)
            with self._channel() as channel:
                call = getattr(control_pb2_grpc.ControlStub(channel), method)  # type: ignore[no-untyped-call]
                answer = call(
                    request, timeout=timeout_s, metadata=[("authorization", f"Bearer {token}")] if token else []
                )
        except ValueError as error:
            raise InputError(f"Cannot send that: {error}") from None
        except grpc.RpcError as error:
            raise self._explain(error) from None
        options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        return dict(MessageToDict(answer, **options))

    def records(
        self, model: str | None, start_s: float, end_s: float, *, with_hashes: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Of the requests that arrived in a span, in order of arrival."""
        fields = {"model": model, "start_s": start_s, "end_s": end_s, "with_hashes": with_hashes}
        page: dict[str, Any] = {"cursor": "", "has_more": True}
        while page["has_more"]:
            page = self.call("GetRecords", QUERY_TIMEOUT_S, cursor=page["cursor"], **fields)
            yield from page["requests"]

    def _channel(self) -> Any:
        direct = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        if not self.certificate_authority:
            return grpc.insecure_channel(self.address, direct)
        try:
            trusted = grpc.ssl_channel_credentials(self.certificate_authority.read_bytes())
        except OSError as error:
            raise InputError(f"--ca: {self.certificate_authority}: {error.strerror}") from None
        return grpc.secure_channel(self.address, trusted, direct)

    def _explain(self, error: Any) -> TrimtabError:
        if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            return InputError(error.details())
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            cause = error.details().rpartition("last error: ")[2]
            return TrimtabError(f"No controller answers at {self.address}; check --controller and --ca ({cause})")
        return TrimtabError(f"The controller refused: {error.details()}")
