"""What `check` can say of the pods without a cluster: whether their patches merge, and their Pod Security level."""

from collections.abc import Callable, Iterator
from functools import partial

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.gateway import gateway_pod
from orchestrator.backends.kubernetes.patch import merged
from orchestrator.backends.kubernetes.pods import frontend_pod, site_of, worker_pod
from orchestrator.backends.kubernetes.security import needed_level
from orchestrator.errors import InputError
from orchestrator.spec.document import Document
from orchestrator.spec.kubernetes import Native, Pod
from orchestrator.spec.model import Spec

_UNLOCKED = "RDMA pins memory; unless the nodes' container runtime lifts the memlock limit, set lockMemory: true"


def review_pods(document: Document, spec: Spec) -> list[str]:
    """Returns remarks, and raises errors."""
    if (exposure := spec.gateway.exposure) and not spec.gateway.may_face_a_network:
        advice = "set gateway.keysSecret, or gateway.anonymous: true if that is meant"
        raise InputError(f"{document.locate(('gateway', exposure))}: anyone could use the API; {advice}")
    for place, patched in ((("pod",), spec.kubernetes.pod), (("controller", "pod"), spec.kubernetes.controller.pod)):
        try:
            merged({}, patched.patch)
        except ValueError as error:
            raise InputError(f"{document.locate(('kubernetes', *place))}: {error}") from None
    remarks = []
    if label := next((label for label in names.SELECTORS if label in spec.common_labels), None):
        remarks.append(f"note: {document.locate(('commonLabels', label))}: trimtab keeps its own value of this label")
    for path, pod, template in _pods(spec):
        try:
            needed = needed_level(template()["spec"])
        except ValueError as error:
            raise InputError(f"{document.locate(path)}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{document.locate(path)}: a part of it does not have the shape that it has in a Pod"
            ) from None
        if needed:
            remarks.append(f"note: {document.locate(path[:-1])}: needs Pod Security `{needed[0]}`, for {needed[1]}")
        if any("rdma" in resource or "efa" in resource for resource in pod.resources) and not pod.lock_memory:
            remarks.append(f"warning: {document.locate((*path, 'resources'))}: {_UNLOCKED}")
    return list(dict.fromkeys(remarks))


def _pods(spec: Spec) -> Iterator[tuple[tuple[str, ...], Pod, Callable[[], Native]]]:
    for name, model in spec.models.items():
        site = site_of(names.ANY_RELEASE, spec, name)
        for role, pool in model.pools.by_role().items():
            yield (
                ("models", name, "pools", role, "pod"),
                pool.pod,
                partial(worker_pod, names.ANY_RELEASE, site, role, spec),
            )
        frontend = spec.kubernetes.frontend.pod
        yield ("kubernetes", "frontend", "pod"), frontend, partial(frontend_pod, names.ANY_RELEASE, site, spec)
    yield ("gateway", "pod"), spec.gateway.pod, partial(gateway_pod, names.ANY_RELEASE, spec)
