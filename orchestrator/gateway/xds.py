"""Serves Envoy its configuration, over one aggregated gRPC stream."""

import asyncio
import hashlib
import importlib
import json
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from envoy.service.discovery.v3 import discovery_pb2
from google.protobuf.json_format import ParseDict

from orchestrator.backends.certificates import GATEWAY
from router.gateway import Config

# In the order in which Envoy must learn of changes, so that no route names a cluster that it lacks.
CLUSTERS, ENDPOINTS, LISTENERS, ROUTES = _TYPES = tuple(
    f"type.googleapis.com/envoy.config.{name}"
    for name in (
        "cluster.v3.Cluster",
        "endpoint.v3.ClusterLoadAssignment",
        "listener.v3.Listener",
        "route.v3.RouteConfiguration",
    )
)
_HTTP_FILTERS = (
    "api_key_auth.v3.api_key_auth",
    "local_ratelimit.v3.local_rate_limit",
    "buffer.v3.buffer",
    "json_to_metadata.v3.json_to_metadata",
    "lua.v3.lua",
    "ext_authz.v3.ext_authz",
    "router.v3.router",
)
for _module in (
    *(f"config.{name}.v3.{name}" for name in ("cluster", "endpoint", "listener", "route")),
    "extensions.filters.network.http_connection_manager.v3.http_connection_manager",
    "extensions.access_loggers.fluentd.v3.fluentd",
    "extensions.request_id.uuid.v3.uuid",
    "extensions.retry.host.previous_hosts.v3.previous_hosts",
    "extensions.retry.priority.previous_priorities.v3.previous_priorities_config",
    "extensions.transport_sockets.tls.v3.tls",
    "extensions.upstreams.http.v3.http_protocol_options",
    "config.trace.v3.opentelemetry",
    *(f"extensions.filters.http.{name}" for name in _HTTP_FILTERS),
):
    importlib.import_module(f"envoy.{_module}_pb2")  # protobuf finds a type by name only once it is imported


class Link(NamedTuple):
    accepted: tuple[str, ...]  # the version of each type that the gateway runs
    is_current: bool


@dataclass(eq=False)
class _Stream:
    node: str = ""
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    accepted: dict[str, str] = field(default_factory=dict)  # by type
    refused: set[str] = field(default_factory=set)


class Discovery:
    def __init__(self, *, checks_peers: bool = False) -> None:
        self._checks_peers = checks_peers
        self._responses: dict[str, Any] = {}
        self._streams: list[_Stream] = []

    @property
    def refusal(self) -> str | None:
        """Lasts until a version of that type is accepted. Envoy's own text may quote the keys, and is left out."""
        kinds = [kind.rpartition(".")[2] for kind in _TYPES if any(kind in one.refused for one in self._streams)]
        return f"Envoy refused its {' and '.join(kinds)}; its own log says why" if kinds else None

    def link_of(self, node: str) -> Link | None:
        if not (stream := next((one for one in reversed(self._streams) if one.node == node), None)):
            return None
        accepted = tuple(stream.accepted.get(kind, "") for kind in self._responses)
        return Link(accepted, accepted == tuple(response.version_info for response in self._responses.values()))

    def publish(self, resources: Mapping[str, Sequence[Config]]) -> None:
        for kind, configs in resources.items():
            version = hashlib.sha256(json.dumps(configs).encode()).hexdigest()[:16]
            if kind not in self._responses or self._responses[kind].version_info != version:
                fields = {"type_url": kind, "version_info": version, "nonce": version}
                typed = [{"@type": kind, **config} for config in configs]
                self._responses[kind] = ParseDict(fields | {"resources": typed}, discovery_pb2.DiscoveryResponse())
                for stream in self._streams:
                    stream.wake.set()

    def hang_up(self) -> None:
        """Envoy keeps its configuration, and connects anew."""
        streams, self._streams = self._streams, []
        for stream in streams:
            stream.wake.set()

    async def StreamAggregatedResources(self, requests: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        if self._checks_peers and context.auth_context().get("x509_common_name") != [GATEWAY.encode()]:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "only a gateway may have the keys")
        stream = _Stream()
        wanted: dict[str, set[str]] = {}
        sent: dict[str, str] = {}

        async def listen() -> None:
            async for request in requests:
                stream.node = stream.node or request.node.id
                stream.accepted[request.type_url] = request.version_info
                if request.error_detail.code:
                    stream.refused.add(request.type_url)
                    logging.warning(self.refusal)
                elif request.response_nonce and request.version_info == request.response_nonce:
                    stream.refused.discard(request.type_url)
                if wanted.get(request.type_url) != set(request.resource_names):
                    wanted[request.type_url] = set(request.resource_names)
                    sent.pop(request.type_url, None)
                    stream.wake.set()

        listening = asyncio.create_task(listen())
        self._streams.append(stream)
        try:
            while await stream.wake.wait() and stream in self._streams:
                stream.wake.clear()
                for kind in _TYPES:
                    response = self._responses.get(kind)
                    if kind in wanted and response and sent.get(kind) != response.version_info:
                        sent[kind] = response.version_info
                        yield response
        finally:
            self._streams = [one for one in self._streams if one is not stream]
            listening.cancel()

    async def DeltaAggregatedResources(self, _: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "only whole snapshots are served")
