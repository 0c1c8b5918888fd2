"""The spec's keys that only Kubernetes reads."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from orchestrator import __version__
from orchestrator.spec.gpus import GpuName
from orchestrator.spec.section import Count, Section, Text
from orchestrator.spec.units import Seconds

MAIN = "main"  # what trimtab's own container is called in each pod
Native = dict[str, Any]  # written as in a Pod, and checked by the API server


def _of_a_template(patch: Native) -> Native:
    for key, value in patch.items():
        if key not in ("metadata", "spec") or not isinstance(value, dict):
            raise ValueError(f"{key!s:.60}: a patch has the mappings `metadata` and `spec`, as a pod's template has")
    return patch


class Patched(Section):
    patch: Annotated[Native, AfterValidator(_of_a_template)] = Field(default_factory=dict)
    """Merged over the pod's template, as by `kubectl patch`. trimtab's container is called `main`."""


class Pod(Patched):
    node_selector: dict[str, Text] = Field(default_factory=dict)
    """As in a Pod."""
    tolerations: list[Native] = Field(default_factory=list)
    """As in a Pod."""
    affinity: Native = Field(default_factory=dict)
    """As in a Pod."""
    priority_class_name: str | None = None
    """As in a Pod."""
    runtime_class_name: str | None = None
    """As in a Pod."""
    annotations: dict[str, Text] = Field(default_factory=dict)
    """Of the Pod, for instance to attach an RDMA network."""
    resources: dict[str, Text] = Field(default_factory=dict)
    """Further resources to request, such as `cpu` or `rdma/ib`."""
    lock_memory: bool = False
    """Run as root with `IPC_LOCK`, with which RDMA can pin memory. It needs Pod Security `privileged`."""
    volumes: list[Native] = Field(default_factory=list)
    """As in a Pod."""
    volume_mounts: list[Native] = Field(default_factory=list)
    """Of the main container."""
    sidecars: list[Native] = Field(default_factory=list)
    """Further containers. They start before the main one and end after it."""


class Replicated(Section):
    replicas: Annotated[Count, Field(le=100)] = 2
    """Number of pods."""
    pod: Pod = Field(default_factory=Pod)


class Controller(Section):
    image: str = f"trimtab-controller:{__version__}"
    """Built from `docker/controller.Dockerfile`."""
    replicas: Annotated[Count, Field(le=5)] = 2
    """One leads; the others watch along, ready to take over."""
    node_selector: dict[str, Text] = Field(default_factory=dict)
    """As in a Pod."""
    tolerations: list[Native] = Field(default_factory=list)
    """As in a Pod."""
    pod: Patched = Field(default_factory=Patched)
    """The gate's pod and that of `helm test` get it too, without its probes, spreading and further containers."""
    token_secret: str | None = None
    """An existing Secret with the control API's token under `token`. The chart makes one if absent."""
    tls_secret: str | None = None
    """An existing TLS Secret for the control API. Without one, the NetworkPolicy lets only `port-forward` reach it."""


class Database(Section):
    image: str = "postgres:17"
    """A later major version cannot read the files of an earlier one."""
    size: Annotated[Text, Field(pattern=r"^\d+(\.\d+)?[MGT]i?$")] = "20Gi"
    """Of its claim. Kubernetes takes this and the class only at the first install; later, resize the claim itself."""
    storage_class: str | None = None
    """The cluster's default if absent."""
    pod: Patched = Field(default_factory=Patched)
    """It also gets the controller's `nodeSelector` and `tolerations`. A change applies when the pod is next deleted."""


class SharedCacheServers(Section):
    image: str = "valkey/valkey:9"
    """It needs `sh` and `valkey-server`."""
    pod: Pod = Field(default_factory=Pod)


class ModelCache(Section):
    claim: str | None = None
    """An existing claim that many pods can write to."""
    host_path: str | None = None
    """A folder on each node."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.claim and self.host_path:
            raise ValueError("set either claim or hostPath")
        return self


class Monitoring(Section):
    pod_monitor: bool = False
    """Make a PodMonitor, for the Prometheus operator."""
    alerts: bool = False
    """Make a PrometheusRule."""
    dashboard: bool = False
    """Make a ConfigMap that Grafana's sidecar loads."""
    namespace: str = "monitoring"
    """Prometheus's. Only it may reach the ports with metrics."""
    labels: dict[str, Text] = Field(default_factory=dict)
    """Labels by which your Prometheus selects the first two."""


class Gang(Section):
    scheduler: Literal["kueue", "volcano"]
    """It must be installed in the cluster."""
    queue: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?$")] = "default"
    """Kueue's LocalQueue, or Volcano's queue."""


class Kubernetes(Section):
    controller: Controller = Field(default_factory=Controller)
    worker_image: str = f"trimtab-worker:{__version__}"
    """For workers and frontends. Built from `docker/worker.Dockerfile`."""
    image_pull_secrets: list[str] = Field(default_factory=list)
    """Names of existing Secrets."""
    hub_token_secret: str | None = None
    """An existing Secret with a Hugging Face token under `HF_TOKEN`, for the pods that ask the hub."""
    registry_secret: str | None = None
    """An existing Secret whose keys, such as `WANDB_API_KEY` or `MLFLOW_TRACKING_URI`, become variables of the
    controller and of the workers that load from a registry."""
    database_secret: str | None = None
    """An existing Secret with a PostgreSQL URL under `url`, for usage and records. If absent, the chart runs one."""
    database: Database = Field(default_factory=Database)
    """The PostgreSQL that the chart runs."""
    shared_cache: SharedCacheServers = Field(default_factory=SharedCacheServers)
    """The Valkey pods of a model's `cache.shared`."""
    model_cache: ModelCache = Field(default_factory=ModelCache)
    """Where downloaded models are kept. If absent, each pod downloads its own."""
    gpu_nodes: dict[GpuName, dict[str, Text]] = Field(default_factory=dict)
    """By GPU type, the labels of its nodes, for a pool's `gpu`; `{}` means any node. Needed only where nodes lack
    the labels of NVIDIA's GPU operator, GKE and Karpenter."""
    pod: Patched = Field(default_factory=Patched)
    """For every pod of the release. A part's own patch goes over it."""
    frontend: Replicated = Field(default_factory=Replicated)
    """Each model's frontends."""
    startup_timeout: Seconds = 1800.0
    """How long a worker may take to download and load its model."""
    upgrade_timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """A revision that has not served by then is given up, under `up` too. Twice `startupTimeout` if absent."""
    gang: Gang | None = None
    """Has a gang scheduler place the pods of each worker that spans nodes, all or none."""
    placement_timeout: Annotated[Seconds, Field(gt=0)] = 600.0
    """A worker of which only some pods have found a node gives up its GPUs after this long, and tries again later."""
    watch_nodes: bool = True
    """Replace the pods of a node that is cordoned or has a spot notice, before they leave. It takes a ClusterRole."""
    successor_timeout: Annotated[Seconds, Field(gt=0)] = 900.0
    """How long a pod on a cordoned node waits for its successor. It then leaves all the same."""
    wait_for: Literal["accepted", "serving"] = "serving"
    """What Helm's `--wait`, Argo CD and Flux wait for: that the spec is served, or only that it is accepted."""
    network_policy: bool = True
    """Open each port only to the pods that need it."""
    monitoring: Monitoring = Field(default_factory=Monitoring)

    @property
    def time_to_serve(self) -> float:
        """After which a new revision is given up."""
        return self.upgrade_timeout or 2 * self.startup_timeout
