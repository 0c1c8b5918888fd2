"""What a release's objects are called and labelled."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

INSTANCE = "app.kubernetes.io/instance"
NAME = "app.kubernetes.io/name"
COMPONENT = "app.kubernetes.io/component"
MANAGED_BY = "app.kubernetes.io/managed-by"
MODEL, REVISION, LEADER = "trimtab.dev/model", "trimtab.dev/revision", "trimtab.dev/leader"
FRONTEND, BATCH = "frontend", "batch"

_LONGEST_BASE = 44  # leaves room for a component and a revision
_CHART_OBJECTS = ("controller", "gateway", "discovery")


def digest(value: Any, length: int = 6) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str

    def own(self, suffix: str) -> str:
        return f"{self.name}-{suffix}"

    def base(self, model: str) -> str:
        """The name of a model's Service, and the start of its other objects' names."""
        name = self.own(model)
        if (
            re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name)
            and len(name) <= _LONGEST_BASE
            and model not in _CHART_OBJECTS
        ):
            return name
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[: _LONGEST_BASE - 7].strip("-")
        return f"{plain or 'model'}-{digest([self.name, model])}"

    def labels(self, base: str | None = None, component: str | None = None) -> dict[str, str]:
        labels = {NAME: "trimtab", INSTANCE: self.name, MODEL: base, COMPONENT: component}
        return {label: value for label, value in labels.items() if value}

    @property
    def selector(self) -> str:
        return ",".join(f"{label}={value}" for label, value in self.labels().items())


def dynamo_namespace(base: str, revision: str) -> str:
    return f"{base}-{revision}"
