"""Serves the control API, with the standard health and reflection services."""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from orchestrator.backends.certificates import AUTHORITY, CONTROLLER, Certificates
from orchestrator.control.api import control_pb2, control_pb2_grpc
from orchestrator.errors import InputError
from orchestrator.shared.addresses import host_port, is_loopback

_SERVICE = control_pb2.DESCRIPTOR.services_by_name["Control"].full_name


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    token: str | None = None
    tls: Path | None = None  # a folder with tls.crt and tls.key
    inner: tuple[int, Any] | None = None  # a second port with its credentials, for the deployment's own pods

    def check(self) -> None:
        if not is_loopback(self.host) and not self.token:
            raise InputError(f"On {self.host} the control API needs a token; set TRIMTAB_TOKEN")
        self.credentials()

    def credentials(self) -> Any:
        if not self.tls:
            return None
        try:
            return grpc.ssl_server_credentials(
                [((self.tls / "tls.key").read_bytes(), (self.tls / "tls.crt").read_bytes())]
            )
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None


def own_credentials(current: Callable[[], Certificates], *, checks_clients: bool) -> Any:
    """With the deployment's own certificates, as they are at each new connection."""

    def configuration() -> Any:
        files = {name: text.encode() for name, text in current().items()}
        own = (files[f"{CONTROLLER}.key"], files[f"{CONTROLLER}.crt"])
        return grpc.ssl_server_certificate_configuration([own], files[AUTHORITY])

    return grpc.dynamic_ssl_server_credentials(configuration(), configuration, checks_clients)


class TokenCheck(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if hmac.compare_digest(dict(details.invocation_metadata).get("authorization", "").encode(), self._expected):
            return await continuation(details)

        async def refuse(_: object, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong or missing; set TRIMTAB_TOKEN")

        return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def serve_api(service: object, listener: Listener) -> AsyncIterator[None]:
    listener.check()
    server = grpc.aio.server(
        interceptors=[TokenCheck(listener.token)] if listener.token else [], options=[("grpc.so_reuseport", 0)]
    )
    control_pb2_grpc.add_ControlServicer_to_server(service, server)  # type: ignore[no-untyped-call]
    health_service = health.aio.HealthServicer()
    await health_service.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = host_port(listener.host, listener.port)
    if listener.tls:
        server.add_secure_port(address, listener.credentials())
    else:
        server.add_insecure_port(address)
    if listener.inner:
        server.add_secure_port(host_port(listener.host, listener.inner[0]), listener.inner[1])
    await server.start()
    try:
        yield
    finally:
        await server.stop(1)
