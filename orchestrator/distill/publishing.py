"""Sends a student's run, and its files, to a registry."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, TrimtabError
from orchestrator.shared.source_names import MLFLOW, WANDB, SourceError, is_alias, is_well_formed
from orchestrator.sources import registry

_RUNS = re.compile(r"wandb://[^/:]+/[^/:]+|mlflow://.+")
_USUAL_EXPERIMENT = "mlflow://trimtab"
_MODEL_FILES = ("*.safetensors", "*.index.json", "*config.json", "tokenizer*", "*.jinja", "*_tokens*.json", "vocab*")
_CHECK_TIMEOUT_S = 60


@dataclass(frozen=True)
class Destination:
    runs: str
    target: str | None

    @classmethod
    def of(cls, log: str | None, publish: str | None) -> "Destination | None":
        """It is tried now, and not only after hours of training."""
        if log and not _RUNS.fullmatch(log):
            raise InputError("--log: write it as wandb://ENTITY/PROJECT or mlflow://EXPERIMENT")
        if publish:
            is_wandb = publish.startswith(WANDB)
            if not (is_well_formed(publish) and is_alias(publish) and (is_wandb or "@" in publish)):
                raise InputError("--publish: write it as wandb://ENTITY/PROJECT/NAME:ALIAS or models:/NAME@ALIAS")
            if fault := _naming_fault(publish):
                raise InputError(f"--publish: {fault}")
            runs = publish.rpartition("/")[0] if is_wandb else _USUAL_EXPERIMENT
            if log and (log != runs if is_wandb else log.startswith(WANDB)):
                raise InputError(f"--log: a run lies beside what it publishes, such as in {runs}")
            log = log or runs
        if not log:
            return None
        try:
            registry.ask(log, "check", {}, _CHECK_TIMEOUT_S)
        except SourceError as error:
            raise InputError(f"{'--publish' if publish else '--log'}: {error}") from None
        return cls(log, publish)

    def __str__(self) -> str:
        return self.target or self.runs

    def send(self, folder: Path, result: Mapping[str, Any]) -> str | None:
        """The published version. No example's text is sent."""
        figures = {f"{name}/{key}": it for name, model in result["models"].items() for key, it in model.items()}
        metrics = {name: figure for name, figure in figures.items() if isinstance(figure, float)}
        run = {"settings": result["settings"], "losses": result["losses"], "metrics": metrics}
        files = sorted({str(path) for pattern in _MODEL_FILES for path in folder.glob(pattern)})
        try:
            version: str | None = registry.ask(self.runs, "log", {}, run=run, files=files, target=self.target)
        except SourceError as error:
            raise TrimtabError(
                f"{error}\nThe student is in {folder}. The same command sends it, and trains no more."
            ) from None
        return version


def _naming_fault(target: str) -> str | None:
    """The registries check names only when they are given the files."""
    if target.startswith(WANDB):
        name = target.rpartition("/")[2].partition(":")[0]
        is_allowed = re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name)
        return None if is_allowed else "W&B takes a name of at most 128 letters, digits, dots, dashes and underscores"
    name, _, alias = target.removeprefix(MLFLOW).partition("@")
    if re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
        return f"MLflow keeps the alias `{alias}` for itself; choose another, such as @live"
    if not re.fullmatch(r"[\w-]{1,255}", alias):
        return "MLflow takes an alias of at most 255 letters, digits, dashes and underscores"
    if ":" in name or name.startswith("..") or name.strip() in ("", "."):
        return "MLflow takes no name that has a colon, or that looks like a path"
    return None
