"""The Deployments that each model should have now, at their sizes. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.names import BATCH, FRONTEND, WANTED, Release, bare_object, with_metadata
from orchestrator.backends.kubernetes.objects import DesiredState, ModelObjects
from orchestrator.backends.kubernetes.revisions import (
    ATTEMPT,
    COMMITS,
    GPUS,
    RUNNING,
    Revision,
    Running,
    attempt_of,
    is_in_use,
    problems_of,
)
from orchestrator.backends.kubernetes.spanning import SPANNING_ANNOTATIONS
from orchestrator.backends.upgrade import STUCK, Deadline, ReplicaPlan, RevisionState, plan_revisions, retire
from orchestrator.pools import Role
from orchestrator.scaling.decision import Decision
from orchestrator.spec.kubernetes import Native


@dataclass
class Workloads:
    """One pass over all models, which share the GPU budget."""

    release: Release
    desired: DesiredState
    running: Running
    now_s: float
    may_shrink: bool
    bodies: list[Native] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        groups = (
            group for model in self.running.values() for revision in model.values() for group in revision.values()
        )
        held = sum((group.replicas + group.counts().draining) * group.number(GPUS) for group in groups)
        self.free_gpus = (self.desired.spec.gpu_budget or math.inf) - held

    def serve(self, name: str, objects: ModelObjects, decision: Decision) -> None:
        spec, revisions = self.desired.spec, self.running[objects.base]
        pools, newest = spec.models[name].pools.by_role(), revisions[objects.revision]
        wanted = {key.role: pool.desired for key, pool in decision.items() if key.model == name}
        minimums = {role.value: pool.min for role, pool in pools.items()}
        olds = [old for label, old in revisions.items() if label != objects.revision and _can_be_sized(old)]
        new = _state_of(newest, wanted, minimums, {role.value: pool.gpus for role, pool in pools.items()})
        if self.may_shrink:
            new = replace(new, outdated=_outdated_workers(objects, newest, list(new.pools)))
        states = [_state_of(old, wanted, minimums) for old in olds]
        failure = "; ".join(problem for group in newest.values() for problem in problems_of(group).values())
        deadline = Deadline(self.desired.digest, spec.kubernetes.time_to_serve, self.now_s, attempt_of(newest), failure)
        plan = plan_revisions(new, states, spec.kubernetes.frontend.replicas, self.free_gpus, deadline)
        if plan.is_stuck:
            self.problems[f"model {name}"] = f"{name}: {STUCK}"
        self.free_gpus = plan.free_gpus
        notes = {ATTEMPT: msgspec.json.encode(plan.attempt).decode()} if plan.attempt else {}
        self._add(objects.deployments, plan.new, new, notes)
        for old, old_plan, state in zip(olds, plan.old, states, strict=True):
            self._add(self._bodies_of(old), old_plan if self.may_shrink else _unchanged(state), state)

    def keep(self, base: str) -> None:
        for revision in self.running[base].values():
            self.bodies += self._bodies_of(revision).values()

    def remove(self, base: str) -> None:
        for revision in filter(_can_be_sized, self.running[base].values()):
            state = _state_of(revision, {}, {})
            self._add(self._bodies_of(revision), retire(state), state)

    def _add(
        self, bodies: Mapping[str, Native], plan: ReplicaPlan, state: RevisionState, notes: Native | None = None
    ) -> None:
        sizes = {**plan.pools, FRONTEND: plan.frontends, BATCH: min(plan.frontends, 1)}
        for component, body in bodies.items():
            annotations = {key: text for key, text in body["metadata"].get("annotations", {}).items() if key != ATTEMPT}
            if component in plan.pools:
                annotations |= {GPUS: str(state.gpus[component]), WANTED: str(state.wanted[component])}
            elif component == FRONTEND:
                annotations |= notes or {}
            spec = body["spec"] | {"replicas": sizes.get(component, 0)}
            self.bodies.append(with_metadata(body, annotations=annotations) | {"spec": spec})

    def _bodies_of(self, revision: Revision) -> dict[str, Native]:
        """The spec that made an old revision is gone, so its desired state is what it has been."""
        bodies = {}
        for component, group in revision.items():
            if seen := group.deployment:
                labels = seen["labels"] | seen["spec"]["selector"]["matchLabels"]
                body = bare_object(self.release, "apps/v1", "Deployment", seen["name"], labels)
                kept = (GPUS, WANTED, COMMITS, ATTEMPT, *SPANNING_ANNOTATIONS)
                body["metadata"]["annotations"] = {key: text for key in kept if (text := group.annotation(key))}
                bodies[component] = body | {"spec": seen["spec"] | {"replicas": group.replicas}}
        return bodies


def _outdated_workers(objects: ModelObjects, revision: Revision, roles: list[str]) -> dict[str, int]:
    """Of the pools that have any, or that have made way for their successors and are not whole again."""
    counts = {}
    for role in roles:
        group, running = revision[role], pod_annotations(objects.deployments[role])[RUNNING]
        if (outdated := group.outdated(running)) or group.replicas < (group.wanted or 0):
            # Until its ReplicaSet has the new template, a successor would be outdated too.
            seen = group.deployment
            has_template = seen and not seen["spec"].get("paused") and pod_annotations(seen).get(RUNNING) == running
            counts[role] = len(outdated) if has_template else 0
    return counts


def _can_be_sized(revision: Revision) -> bool:
    return is_in_use(revision) and any(group.deployment for group in revision.values())


def _state_of(
    revision: Revision, wanted: Mapping[Role, int], minimums: Mapping[str, int], gpus: Mapping[str, int] | None = None
) -> RevisionState:
    """`gpus` is given for the newest revision, whose Deployments may not exist yet."""
    gpus = gpus or {role.value: revision[role].number(GPUS) for role in Role if role in revision}
    return RevisionState(
        revision[FRONTEND].counts(),
        {role: revision[role].counts() for role in gpus},
        gpus,
        {role: wanted.get(Role(role), revision[role].wanted or 1) for role in gpus},
        {role: minimums.get(role, 1) for role in gpus},
    )


def _unchanged(state: RevisionState) -> ReplicaPlan:
    return ReplicaPlan(state.frontends.desired, {role: pool.desired for role, pool in state.pools.items()})
