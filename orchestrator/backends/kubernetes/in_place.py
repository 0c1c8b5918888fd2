"""Gives a Deployment a new template without having Kubernetes replace its pods.

That suits two kinds of change. One is of settings that only new pods need, such as a pull secret. The other is any
change to workers, which trimtab replaces itself, since a rolling update knows nothing of the GPU budget.

A Deployment rolls when no ReplicaSet has its template. So it is paused while its ReplicaSet is given the same one.
"""

from collections.abc import Iterator
from contextlib import suppress

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import CONFLICT, NOT_FOUND, Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.backends.kubernetes.names import with_metadata
from orchestrator.backends.kubernetes.revisions import GPUS, RUNNING, SETTINGS, WHOLE, Group, condition
from orchestrator.spec.kubernetes import Native

_HASH = "pod-template-hash"


def marked(body: Native, resting: Native) -> Native:
    """`resting` is the same Deployment, but for the settings that restart nothing."""
    template = body["spec"]["template"]
    marks = {RUNNING: names.digest(resting["spec"]["template"], 10), WHOLE: names.digest(template, 10)}
    return with_pod_annotations(body, marks)


def pod_annotations(body: Native) -> dict[str, str]:
    return dict(body["spec"]["template"]["metadata"].get("annotations") or {})


def with_pod_annotations(body: Native, annotations: dict[str, str]) -> Native:
    template = with_metadata(body["spec"]["template"], annotations=pod_annotations(body) | annotations)
    return body | {"spec": body["spec"] | {"template": template}}


class InPlace:
    def __init__(self, api: Api, cache: Cache) -> None:
        self._api, self._cache = api, cache
        self.problems: dict[str, str] = {}

    def carried_out(self, bodies: list[tuple[Native, Group]]) -> list[Native]:
        """The Deployments to apply now. Each comes with what runs of it."""
        newest = {
            one["owner"]: one
            for one in sorted(self._cache.replica_sets.snapshot().values(), key=lambda one: one["number"])
        }
        self.problems = {}
        return [self._next(body, group, newest.get(body["metadata"]["name"])) for body, group in bodies]

    def _next(self, body: Native, group: Group, replica_set: Native | None) -> Native:
        wanted, is_worker = pod_annotations(body), GPUS in body["metadata"].get("annotations", {})
        if not (replica_set and group.deployment and WHOLE in wanted):
            return body
        has = replica_set["pod_annotations"]
        is_swapping = has.get(WHOLE) != wanted[WHOLE] and (is_worker or has.get(RUNNING) == wanted[RUNNING])
        try:
            if is_swapping and group.deployment["spec"].get("paused"):
                self._swap(replica_set, group.deployment["spec"]["template"])
            elif not is_swapping:
                self._update_pods(group, wanted, is_worker)
        except ApiError as error:
            if error.status not in (NOT_FOUND, CONFLICT):  # for which the cache was behind
                self.problems[f"pods of {body['metadata']['name']}"] = (
                    f"{body['metadata']['name']} cannot be updated: {error}"
                )
        return body | {"spec": body["spec"] | {"paused": True}} if is_swapping else body

    def _swap(self, replica_set: Native, template: Native) -> None:
        """`template` must be as the API server has completed it."""
        labels = template["metadata"]["labels"] | {_HASH: replica_set["labels"][_HASH]}
        answer = self._api.replace(
            "ReplicaSet", replica_set["name"], "/spec/template", with_metadata(template, labels=labels)
        )
        self._cache.replica_sets.remember(answer)

    def _update_pods(self, group: Group, wanted: dict[str, str], is_worker: bool) -> None:
        for pod in _with_other_settings(group, wanted):
            changes = {"metadata": {"annotations": {SETTINGS: wanted[SETTINGS]}}}
            self._cache.pods.remember(self._api.patch("Pod", pod["name"], changes))
        for pod in group.outdated(wanted[RUNNING]) if is_worker else ():
            if not condition(pod, "Ready"):  # it serves nobody, and the change may be what it lacks
                with suppress(ApiError):
                    self._api.delete("Pod", pod["name"], pod["uid"])


def _with_other_settings(group: Group, wanted: dict[str, str]) -> Iterator[Native]:
    return (pod for pod in group.pods if SETTINGS in wanted and pod["annotations"].get(SETTINGS) != wanted[SETTINGS])
