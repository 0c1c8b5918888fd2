"""What going from one spec to another restarts, and which caches it drops. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.backends.kubernetes.gateway import GATEWAY, gateway_deployment
from orchestrator.backends.kubernetes.in_place import pod_annotations
from orchestrator.backends.kubernetes.names import ANY_RELEASE
from orchestrator.backends.kubernetes.objects import model_objects
from orchestrator.backends.kubernetes.revisions import RUNNING
from orchestrator.backends.kubernetes.shared_cache import shard_objects
from orchestrator.launch.identity import changed_keys, identity_in_pods, kv_values, shared_kv_values
from orchestrator.pools import Role
from orchestrator.spec.choices import DiskVolume
from orchestrator.spec.kubernetes import Native
from orchestrator.spec.model import Spec


class Restart(NamedTuple):
    model: str | None  # None for what all share
    part: str
    cause: str

    def __str__(self) -> str:
        return f"Restarts {'/'.join(filter(None, (self.model, self.part)))}: {self.cause}."


class Drop(NamedTuple):
    model: str
    tier: str
    cause: str

    def __str__(self) -> str:
        return f"Drops the {self.tier} cache of {self.model}: {self.cause}."


def restarts(old: Spec, new: Spec) -> Iterator[Restart]:
    if _differ(gateway_deployment(ANY_RELEASE, old), gateway_deployment(ANY_RELEASE, new)):
        yield Restart(None, GATEWAY, "its pod differs")
    for name in old.models:
        before = model_objects(ANY_RELEASE, old, name).deployments
        if name not in new.models:
            yield from (Restart(name, part, "the model is removed") for part in before)
        elif keys := changed_keys(identity_in_pods(old, name).values, identity_in_pods(new, name).values):
            yield from (Restart(name, part, f"a new revision, for {keys}") for part in before)
        else:
            after = model_objects(ANY_RELEASE, new, name).deployments
            for part in before:
                if part not in after or _differ(before[part], after[part]):
                    yield Restart(name, part, "its pod differs" if part in after else "it is removed")


def drops(old: Spec, new: Spec, restarted: list[Restart]) -> Iterator[Drop]:
    parts = {(restart.model, restart.part) for restart in restarted}
    for name, model in old.models.items():
        role = next(role for role in model.pools.by_role() if role.prefills)
        if cause := _why_the_shared_cache_is_lost(old, new, name, role):
            yield Drop(name, "shared", cause)
        if (name, role) not in parts:
            continue
        yield from (Drop(name, tier, "its workers restart") for tier in ("engine", *["RAM"] * bool(model.cache)))
        if not (disk := model.cache and model.cache.disk):
            continue
        later = new.models.get(name)
        later_disk = later.cache.disk if later and later.cache and role in later.pools.by_role() else None
        if not (later and later_disk and later_disk.path == disk.path):
            yield Drop(name, "disk", "no worker will read its folder")
        elif keys := changed_keys(kv_values(model, role), kv_values(later, role)):
            yield Drop(name, "disk", f"its KV would differ, for {keys}")
        elif identity_in_pods(old, name).values["image"] != identity_in_pods(new, name).values["image"]:
            yield Drop(name, "disk", "if the new image has another vLLM or LMCache")
        elif {disk.volume, later_disk.volume} != {DiskVolume.HOST_PATH}:
            yield Drop(name, "disk", "on Kubernetes only, where its volume ends with the pod")


def _why_the_shared_cache_is_lost(old: Spec, new: Spec, name: str, role: Role) -> str | None:
    model, later = old.models[name], new.models.get(name)
    if not (before := model.shared_cache):
        return None
    after = later.shared_cache if later and role in later.pools.by_role() else None
    if not (later and after and (after.url, after.path) == (before.url, before.path)):
        return "no worker will read it"
    if shard_objects(ANY_RELEASE, old, name) != shard_objects(ANY_RELEASE, new, name):
        return "its servers restart"
    if keys := changed_keys(shared_kv_values(model, role), shared_kv_values(later, role)):
        return f"its KV would differ, for {keys}"
    if later.source != model.source:
        return "if the new source has other weights"
    if identity_in_pods(old, name).values["image"] != identity_in_pods(new, name).values["image"]:
        return "if the new image has other packages"
    return None


def _differ(before: Native, after: Native) -> bool:
    return pod_annotations(before)[RUNNING] != pod_annotations(after)[RUNNING]
