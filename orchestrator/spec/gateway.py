"""The spec's `gateway` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.spec.choices import Priority
from orchestrator.spec.kubernetes import Native, Pod
from orchestrator.spec.section import Count, Section, SpecPath, Text
from orchestrator.spec.units import Bytes

CLIENT_NAME = r"[A-Za-z0-9_.@-]{1,64}"
ClientName = Annotated[str, Field(pattern=f"^{CLIENT_NAME}$")]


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


class Client(Section):
    priority: Priority = Priority.NORMAL
    """Under overload, the lowest waits and is refused first."""
    tokens_per_minute: Count | None = None
    """Prompt and answer tokens together, over all of the gateway's pods. The gateway's own if absent."""
    max_concurrent: Count | None = None
    """Requests that it may have open at once, over all of the gateway's pods. The gateway's own if absent."""
    models: list[Text] | None = None
    """The models and adapters that it may ask for and see. All if absent."""


class Gateway(Section):
    keys_file: SpecPath | None = None
    """One machine: a YAML file with each client's keys. With no keys, everyone is let in."""
    keys_secret: str | None = None
    """Kubernetes: an existing Secret with an entry for each client, and one key a line."""
    anonymous: bool = False
    """Face a network without keys. `up --host`, an Ingress, an HTTPRoute or an outside Service is otherwise refused."""
    requests_per_minute: Count | None = None
    """Limit for each key, on each of the gateway's pods."""
    client_requests_per_minute: dict[str, Count] = Field(default_factory=dict)
    """Other limits, by client."""
    tokens_per_minute: Count | None = None
    """Budget for each client that has none of its own."""
    max_concurrent: Count | None = None
    """Limit on open requests for each client that has none of its own."""
    clients: Annotated[dict[ClientName, Client], Field(max_length=10_000)] = Field(default_factory=dict)
    """Terms by client, under the names that the keys have."""
    max_body: Annotated[Bytes, Field(le=2**30)] = 45_000_000
    """Largest request."""
    separate_caches: bool = True
    """Keep each client's cached KV apart from the others'. In a shared cache, one can test guesses at prompts."""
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

    @property
    def exposure(self) -> str | None:
        """The key that opens it to more than the cluster."""
        is_outside = self.service.type in ("NodePort", "LoadBalancer")
        ways = {"ingress": self.ingress, "httpRoute": self.http_route, "service": is_outside}
        return next((key for key, is_used in ways.items() if is_used), None)

    @property
    def may_face_a_network(self) -> bool:
        return self.has_keys or self.anonymous

    @property
    def priorities(self) -> frozenset[Priority]:
        """Those that a client with a key may have."""
        stated = (client.priority for client in self.clients.values())
        return frozenset({Priority.NORMAL, *stated} if self.has_keys else ())

    def request_limit(self, client: str) -> int | None:
        return self.client_requests_per_minute.get(client, self.requests_per_minute)

    def token_budget(self, client: str) -> int | None:
        return (self.clients[client].tokens_per_minute if client in self.clients else None) or self.tokens_per_minute

    def concurrency_limit(self, client: str) -> int | None:
        return (self.clients[client].max_concurrent if client in self.clients else None) or self.max_concurrent

    def priority(self, client: str) -> Priority:
        return self.clients[client].priority if client in self.clients else Priority.NORMAL

    @model_validator(mode="after")
    def _keys_for_what_needs_them(self) -> Self:
        limits = (self.requests_per_minute, self.client_requests_per_minute, self.tokens_per_minute, self.clients)
        if not self.has_keys and any((*limits, self.max_concurrent)):
            raise ValueError("limits and priorities go by API key; set keysFile or keysSecret")
        if self.has_keys and self.anonymous:
            raise ValueError("set either anonymous or keys")
        return self
