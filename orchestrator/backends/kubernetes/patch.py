"""Strategic merge of a pod template, as `kubectl patch` does it. The chart's `trimtab.merge` does the same."""

from typing import Any

from orchestrator.spec.kubernetes import Native

# The lists whose entries merge, and by which key. Any other list is replaced.
MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# An entry of these has one source, so the patch's takes the place of ours.
ONE_SOURCE = ("env", "volumes")
_DIRECTIVE = "$patch"


def merged(base: Any, patch: Native) -> Native:
    """Raises `ValueError` for a patch that has no meaning."""
    result = dict(base) if isinstance(base, dict) and patch.get(_DIRECTIVE) != "replace" else {}
    for key, value in patch.items():
        if key == _DIRECTIVE and value == "replace":
            continue
        if str(key).startswith("$"):
            raise ValueError(f"{key}: the only directives are `$patch: delete` and `$patch: replace`")
        if value is None or (isinstance(value, dict) and value.get(_DIRECTIVE) == "delete"):
            result.pop(key, None)
        elif key in MERGE_KEYS and list in (type(value), type(result.get(key))):  # a label, too, can be called `env`
            result[key] = _merged_list(key, result.get(key, []), value)
        else:
            result[key] = merged(result.get(key), value) if isinstance(value, dict) else value
    return result


def _merged_list(name: str, base: list[Native], patch: Any) -> list[Native]:
    key, replace_all = MERGE_KEYS[name], {_DIRECTIVE: "replace"}
    if not isinstance(patch, list):
        raise ValueError(f"{name} must be a list")
    result = [] if replace_all in patch else list(base)
    for entry in (entry for entry in patch if entry != replace_all):
        if not isinstance(entry, dict) or key not in entry:
            raise ValueError(f"each entry of {name} needs the key {key}")
        index = next((index for index, old in enumerate(result) if old.get(key) == entry[key]), len(result))
        old = result[index] if index < len(result) else {}
        if name in ONE_SOURCE:
            old = {field: value for field, value in old.items() if field in entry}
        result[index : index + 1] = [] if entry.get(_DIRECTIVE) == "delete" else [merged(old, entry)]
    return result
