"""What, beside the keys that count everywhere, makes a new revision on Kubernetes. No I/O.

It is whatever can give a worker other code, other files or other GPUs. Any other change to a pod replaces the pods of
its own pool alone, within the revision.
"""

from orchestrator.backends.kubernetes.template import MAIN
from orchestrator.launch.identity import Values, revision_values, values_of, without_live_settings
from orchestrator.spec.kubernetes import Kubernetes, Native
from orchestrator.spec.model import Spec
from orchestrator.worker.registry import is_in_registry

POD_REVISION_KEYS = ("volumes", "volume_mounts", "node_selector", "affinity", "runtime_class_name")
_OF_A_PATCH = ("volumes", "initContainers", "nodeSelector", "affinity", "runtimeClassName")
_OF_ITS_MAIN_CONTAINER = ("image", "command", "args", "env", "envFrom", "volumeMounts")


def revision_values_in_pods(spec: Spec, name: str) -> Values:
    model, settings = spec.models[name], spec.kubernetes
    values = revision_values(spec, name) | _of_patch(settings.pod.patch, "kubernetes.pod.patch.")
    values["image"] = model.engine.image or settings.worker_image
    values["global.imageRegistry"] = spec.helm_global.get("imageRegistry")
    if any(map(is_in_registry, model.sources())):
        values["kubernetes.registry_secret"] = settings.registry_secret
    for role, pool in model.pools.by_role().items():
        values |= values_of(pool.pod, POD_REVISION_KEYS, f"pools.{role}.pod.")
        values |= _of_patch(pool.pod.patch, f"pools.{role}.pod.patch.")
    return values


def _of_patch(patch: Native, prefix: str) -> Values:
    body = patch.get("spec", {})
    main: Native = next((one for one in body.get("containers") or () if one.get("name") == MAIN), {})
    parts = [(body, _OF_A_PATCH), (main, _OF_ITS_MAIN_CONTAINER)]
    return {prefix + key: part[key] for part, keys in parts for key in keys if key in part}


def at_rest(spec: Spec, names: list[str]) -> Spec:
    """With only these models, and with the usual value for each setting that restarts nothing."""
    usual = {"startup_timeout": Kubernetes().startup_timeout, "image_pull_secrets": []}
    models = {name: without_live_settings(spec.models[name]) for name in names}
    return spec.model_copy(update={"models": models, "kubernetes": spec.kubernetes.model_copy(update=usual)})
