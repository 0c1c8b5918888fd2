"""Rewrites the user's spec for other hardware. What is replayed is loaded from what would be saved."""

import copy
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.pools import Role
from orchestrator.simulator.subject import Subject, subject_of
from orchestrator.spec.document import Document
from orchestrator.spec.gpus import NODE_LABELS, find_gpu
from orchestrator.spec.load import read_document, typed_spec

Data = dict[str, Any]
Sizes = Mapping[Role, int]
DISAGGREGATED, AGGREGATED = (Role.PREFILL, Role.DECODE), (Role.AGGREGATED,)
_OF_ONE_HARDWARE = ("gpu", "profile", "kvBlocks")


def with_absolute_paths(document: Document, folder: Path) -> Any:
    return _resolved(document.data, typed_spec(document, folder).model_dump(mode="json"))


def _resolved(written: Any, read: Any) -> Any:
    if isinstance(written, dict) and isinstance(read, dict):
        return {key: _resolved(value, read.get(key)) for key, value in written.items()}
    return read if isinstance(read, str) and read.startswith("/") else written


class Layout(NamedTuple):
    gpu: str
    tensor_parallel: int

    def __str__(self) -> str:
        return f"{self.gpu}/TP{self.tensor_parallel}" if self.tensor_parallel > 1 else self.gpu


@dataclass(frozen=True)
class Design:
    roles: tuple[Role, ...]
    layouts: tuple[Layout, ...] = ()  # one for each role; without them, the spec's own

    @property
    def form(self) -> str:
        return "split" if self.roles == DISAGGREGATED else "aggregated"


class Designer:
    def __init__(self, base: Subject, data: Data, prices: Mapping[str, float]) -> None:
        """`prices` are those of the GPU types to choose from. If there are none, the spec's hardware stays."""
        self.base, self.prices, self._data = base, prices, data
        self._subjects: dict[Design, Subject] = {}
        self._lock = threading.Lock()

    @classmethod
    def load(cls, path: Path, name: str | None, gpus: Mapping[str, float | None]) -> "Designer":
        document = read_document(path)
        bare = replace(document, data=_without_hardware(document.data)) if gpus else document
        base = subject_of(bare, path.absolute().parent, name)
        data = with_absolute_paths(document, base.folder)
        stated = {find_gpu(gpu).name: float(price) for gpu, price in (data.get("prices") or {}).items()}
        prices = {gpu: stated.get(gpu, math.nan) if price is None else price for gpu, price in gpus.items()}
        if unpriced := [gpu for gpu, price in prices.items() if not price > 0]:
            raise InputError(f"--gpu: give the price of {unpriced[0]} for an hour, like {unpriced[0]}=2.50")
        return cls(base, data | {"prices": stated | prices} if prices else data, prices)

    @property
    def own(self) -> Design:
        return Design(tuple(self.base.model.pools.by_role()))

    def changed(self, **keys: object) -> "Designer":
        """With other values for keys of the model. A section keeps the keys that are not given."""
        data = copy.deepcopy(self._data)
        data["models"][self.base.name] = _merged(data["models"][self.base.name], keys)
        return Designer(self.base, data, self.prices)

    def subject(self, design: Design) -> Subject:
        """Raises `InputError` if `check` would refuse it."""
        with self._lock:
            if design not in self._subjects:
                subject = subject_of(Document("", self.spec(design)), self.base.folder, self.base.name)
                is_priced = self.prices or self.base.prices  # all designs, or they could not be compared
                self._subjects[design] = subject if is_priced else replace(subject, prices=None)
            return self._subjects[design]

    def spec(self, design: Design, sizes: Sizes | None = None, *, is_fixed: bool = False) -> Data:
        """`sizes` are the pools' first, or their only ones."""
        data = copy.deepcopy(self._data)
        model = data["models"][self.base.name]
        model["pools"] = {role: pool or {} for role, pool in (model.get("pools") or {}).items()}
        if design.roles != self.own.roles:
            self._change_form(model, design.roles)
        for role, layout in zip(design.roles, design.layouts, strict=False):
            _change_hardware(model, model["pools"].setdefault(role.value, {}), layout)
        for role, size in (sizes or {}).items():
            pool = model["pools"].setdefault(role.value, {})
            pool.pop("initial", None)
            pool |= {"min": size, "max": size} if is_fixed else {"initial": size}
        if is_fixed:
            model.pop("schedule", None)
        return data

    def _change_form(self, model: Data, roles: tuple[Role, ...]) -> None:
        own = self.base.model.pools.by_role()
        like = model["pools"].get(self.own.roles[-1]) or {}
        least = min(min(pool.min for pool in own.values()), 1)
        bounds = {"min": least, "max": sum(pool.max for pool in own.values())}
        first = math.ceil(sum(pool.initial_size for pool in own.values()) / len(roles))
        model["pools"] = {role.value: copy.deepcopy(like) | bounds | {"initial": first} for role in roles}
        (model.get("router") or {}).pop("localPrefill", None)
        model.pop("roleChange", None)
        for floor, stated in zip(self.base.model.schedule, model.get("schedule") or (), strict=True):
            each = math.ceil(sum(size for role, size in floor.min.items() if role in own) / len(roles))
            stated["min"] = {role.value: max(each, 1) for role in roles}


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return copy.deepcopy(new)


def _change_hardware(model: Data, pool: Data, layout: Layout) -> None:
    pool.pop("initial", None)
    if pool.get("gpu") != layout.gpu:
        for label in NODE_LABELS:
            ((pool.get("pod") or {}).get("nodeSelector") or {}).pop(label, None)
    gpus = layout.tensor_parallel * int(pool.get("dataParallel") or 1) * int(pool.get("pipelineParallel") or 1)
    pool |= {"gpu": layout.gpu, "gpus": gpus, "nodes": math.ceil(gpus / find_gpu(layout.gpu).per_node)}
    if pool["nodes"] == 1:
        del pool["nodes"]
    _forget_timings(model)


def _forget_timings(model: Data) -> None:
    if simulated := {
        key: it for key, it in (model.pop("simulated", None) or {}).items() if key not in _OF_ONE_HARDWARE
    }:
        model["simulated"] = simulated
    if (model.get("engine") or {}).get("kind") == "cpu":
        del model["engine"]["kind"]


def _without_hardware(data: Any) -> Any:
    """So that a spec whose own GPUs are too small can be planned for."""
    data = copy.deepcopy(data)
    with suppress(AttributeError, KeyError, TypeError):  # the check says what is wrong with it
        for model in data["models"].values():
            _forget_timings(model)
            for pool in (model.get("pools") or {}).values():
                (pool or {}).pop("gpu", None)
    return data
