"""The release's state in one word, for `kubectl wait` and the chart's gate."""

from enum import StrEnum

from orchestrator.backends.kubernetes.deadline import attempt_of
from orchestrator.backends.kubernetes.gateway import GATEWAY
from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.objects import DesiredState, ModelObjects
from orchestrator.backends.kubernetes.revisions import RUNNING, Group, Revision, Running
from orchestrator.spec.kubernetes import Native


class Phase(StrEnum):
    REFUSED = "Refused"  # the newest spec is not the one in force
    FAILED = "Failed"  # a revision was given up
    PROGRESSING = "Progressing"
    DEGRADED = "Degraded"  # all runs, but the gateway does not serve its clients
    SERVING = "Serving"


def phase_of(desired: DesiredState, running: Running, gateway: Native, *, is_applied: bool, has_faults: bool) -> Phase:
    models = [(objects, running[objects.base]) for objects in desired.models.values()]
    if any(given_up_for(desired, revisions.get(objects.revision, {})) for objects, revisions in models):
        return Phase.FAILED
    has_gateway = _is_up_to_date(running[""][""][GATEWAY], gateway)
    if not (is_applied and has_gateway and all(_only_the_newest_serves(*model) for model in models)):
        return Phase.PROGRESSING
    return Phase.DEGRADED if has_faults else Phase.SERVING


def _is_up_to_date(group: Group, body: Native) -> bool:
    return bool(group.ready() or group.wanted == 0) and not group.outdated(pod_annotations(body)[RUNNING])


def given_up_for(desired: DesiredState, newest: Revision) -> str | None:
    attempt = attempt_of(newest)
    return attempt.given_up_for if attempt and attempt.spec == desired.digest else None


def _only_the_newest_serves(objects: ModelObjects, revisions: dict[str, Revision]) -> bool:
    olds = (group for label, old in revisions.items() if label != objects.revision for group in old.values())
    newest = revisions.get(objects.revision, {})
    parts = ((newest.get(part, Group()), body) for part, body in objects.deployments.items())
    return all(_is_up_to_date(*part) for part in parts) and not any(map(Group.staying, olds))
