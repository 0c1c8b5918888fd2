"""The Deployments that each model should have now, at their sizes. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.backends.kubernetes.deadline import ATTEMPT, as_annotations, attempt_of, next_attempt
from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.names import BATCH, FRONTEND, Release
from orchestrator.backends.kubernetes.objects import DesiredState, ModelObjects
from orchestrator.backends.kubernetes.parts import bare_object, with_metadata
from orchestrator.backends.kubernetes.problems import problems_of
from orchestrator.backends.kubernetes.revisions import COMMITS, GPUS, RUNNING, WANTED, Revision, Running, is_in_use
from orchestrator.backends.upgrade import (
    STUCK,
    ReplicaPlan,
    RevisionState,
    Step,
    next_step,
    replacing,
    retire,
    roll_back,
)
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
        self._free_gpus = (self.desired.spec.gpu_budget or math.inf) - held

    def serve(self, name: str, objects: ModelObjects, decision: Decision) -> None:
        spec, revisions = self.desired.spec, self.running[objects.base]
        pools, newest = spec.models[name].pools.by_role(), revisions[objects.revision]
        wanted = {key.role: pool.desired for key, pool in decision.items() if key.model == name}
        minimums = {role.value: pool.min for role, pool in pools.items()}
        olds = [old for label, old in revisions.items() if label != objects.revision and _can_be_sized(old)]
        # A model that has scaled to zero wakes for an upgrade, which must show that the new revision can serve.
        awake = {role: max(size, 1) for role, size in wanted.items()} if olds else wanted
        new = _state_of(newest, awake, minimums, {role.value: pool.gpus for role, pool in pools.items()})
        states = [_state_of(old, wanted, minimums) for old in olds]
        step, attempt = next_step(new, states, spec.kubernetes.frontend.replicas, self._free_gpus), None
        if not new.serves and any(state.frontends.desired for state in states):
            causes = [problem for group in newest.values() for problem in problems_of(group).values()]
            cause = "; ".join([STUCK] if step.is_stuck else causes) or "its pods did not turn ready"
            timeout_s = spec.kubernetes.upgrade_timeout or 2 * spec.kubernetes.startup_timeout
            attempt = next_attempt(attempt_of(newest), self.desired.digest, self.now_s, timeout_s, cause)
            if attempt.given_up_for:
                step = roll_back(new, states, spec.kubernetes.frontend.replicas, self._free_gpus)
        if not olds and self.may_shrink:
            step = self._replacing_outdated(step, objects, newest, new)
        if step.is_stuck:
            self.problems[f"model {name}"] = f"{name}: {STUCK}"
        self._free_gpus = step.free_gpus
        self._add(objects.deployments, step.new, new, as_annotations(attempt))
        for old, plan, state in zip(olds, step.old, states, strict=True):
            self._add(self._bodies_of(old), plan if self.may_shrink else _unchanged(state), state)

    def _replacing_outdated(self, step: Step, objects: ModelObjects, revision: Revision, state: RevisionState) -> Step:
        sizes, free_gpus, is_stuck = dict(step.new.pools), step.free_gpus, False
        for role, wanted in step.new.pools.items():
            group, gpus = revision[role], state.gpus[role]
            outdated = group.outdated(running := pod_annotations(objects.deployments[role])[RUNNING])
            if not (outdated or group.replicas < (group.wanted or 0)):
                continue
            # Until its ReplicaSet has the new template, a successor would be outdated too.
            seen = group.deployment
            has_template = seen and not seen["spec"].get("paused") and pod_annotations(seen).get(RUNNING) == running
            spare = max(free_gpus // gpus, 0) if free_gpus < math.inf else math.inf
            size = replacing(group.counts(), wanted, state.minimums[role], len(outdated) if has_template else 0, spare)
            sizes[role], is_stuck = wanted if size is None else size, is_stuck or size is None
            free_gpus -= max(sizes[role] - group.replicas, 0) * gpus
        return Step(ReplicaPlan(step.new.frontends, sizes), [], free_gpus, is_stuck)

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
                kept = (GPUS, WANTED, COMMITS, ATTEMPT)
                body["metadata"]["annotations"] = {key: text for key in kept if (text := group.annotation(key))}
                bodies[component] = body | {"spec": seen["spec"]}
        return bodies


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
