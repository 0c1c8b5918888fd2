"""The release's state in one word, for `kubectl wait` and the chart's gate."""

from enum import StrEnum

from orchestrator.backends.kubernetes.deadline import attempt_of
from orchestrator.backends.kubernetes.gateway import GATEWAY
from orchestrator.backends.kubernetes.objects import DesiredState, ModelObjects
from orchestrator.backends.kubernetes.revisions import Group, Revision, Running


class Phase(StrEnum):
    REFUSED = "Refused"  # the newest spec is not the one in force
    FAILED = "Failed"  # a revision was given up
    PROGRESSING = "Progressing"
    SERVING = "Serving"


def phase_of(desired: DesiredState, running: Running, *, is_applied: bool) -> Phase:
    models = [(objects, running[objects.base]) for objects in desired.models.values()]
    if any(given_up_for(desired, revisions.get(objects.revision, {})) for objects, revisions in models):
        return Phase.FAILED
    has_gateway = not desired.gateway or bool(running[""][""][GATEWAY].ready())
    is_serving = is_applied and has_gateway and all(_only_the_newest_serves(*model) for model in models)
    return Phase.SERVING if is_serving else Phase.PROGRESSING


def given_up_for(desired: DesiredState, newest: Revision) -> str | None:
    attempt = attempt_of(newest)
    return attempt.given_up_for if attempt and attempt.spec == desired.digest else None


def _only_the_newest_serves(objects: ModelObjects, revisions: dict[str, Revision]) -> bool:
    olds = (group for label, old in revisions.items() if label != objects.revision for group in old.values())
    newest = revisions.get(objects.revision, {})
    groups = (newest.get(part, Group()) for part in objects.deployments)
    return all(group.ready() or group.wanted == 0 for group in groups) and not any(map(Group.staying, olds))
