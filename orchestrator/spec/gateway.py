"""The spec's `gateway` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.spec.kubernetes import Native, Pod
from orchestrator.spec.section import Count, Section, SpecPath, Text
from orchestrator.spec.units import Bytes


class Ingress(Section):
    host: str
    """The public host name."""
    class_name: str | None = None
    """The cluster's default if absent."""
    tls_secret: str | None = None
    """An existing TLS Secret."""
    annotations: dict[str, Text] = Field(default_factory=dict)
    """Use them to lift your ingress controller's limits on body size and time, and to turn its buffering off."""


class HttpRoute(Section):
    parent_refs: list[Native]
    """As in an HTTPRoute."""
    hostnames: list[str] = Field(default_factory=list)
    """As in an HTTPRoute."""


class Service(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] | None = None
    """`ClusterIP` if absent."""
    annotations: dict[str, Text] = Field(default_factory=dict)
    """For your cloud's load balancer."""


class Gateway(Section):
    keys_file: SpecPath | None = None
    """One machine: a file of `client: key` lines. With no keys, everyone is let in."""
    keys_secret: str | None = None
    """Kubernetes: an existing Secret with an entry for each client."""
    requests_per_minute: Count | None = None
    """Limit for each key, on each of the gateway's pods."""
    client_requests_per_minute: dict[str, Count] = Field(default_factory=dict)
    """Other limits, by client."""
    max_body: Annotated[Bytes, Field(le=2**30)] = 45_000_000
    """Largest request."""
    separate_caches: bool = False
    """Keep each client's cached KV apart from the others'."""
    replicas: Annotated[Count, Field(le=100)] = 2
    """Kubernetes only."""
    image: str = "envoyproxy/envoy:v1.40.2"
    """Kubernetes only."""
    pod: Pod = Field(default_factory=Pod)
    """Kubernetes only."""
    service: Service = Field(default_factory=Service)
    """Kubernetes only."""
    ingress: Ingress | None = None
    """Kubernetes only."""
    http_route: HttpRoute | None = None
    """Kubernetes only."""

    @property
    def has_keys(self) -> bool:
        return bool(self.keys_file or self.keys_secret)

    @model_validator(mode="after")
    def _keys_for_what_needs_them(self) -> Self:
        if not self.has_keys and (self.requests_per_minute or self.client_requests_per_minute or self.separate_caches):
            raise ValueError("rate limits and separate caches go by API key; set keysFile or keysSecret")
        return self
