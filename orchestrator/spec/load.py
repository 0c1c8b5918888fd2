"""A file to a spec that can work, or to one message that says what is wrong and where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import InputError
from orchestrator.sizing.memory import cpu_kv_cache_size
from orchestrator.sizing.rules import review
from orchestrator.sizing.shape import ModelShape, find_shape, syntax_fault
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.document import MAX_BYTES, Document, Finding, Severity, parse_document
from orchestrator.spec.model import Spec

_MAX_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class CheckedSpec:
    spec: Spec
    shapes: dict[str, ModelShape | None]
    remarks: list[str]  # warnings and notes; errors are raised


def load_spec(path: Path, engine: EngineKind | None = None) -> CheckedSpec:
    """Read and check a spec. `engine` replaces every model's `engine.kind`."""
    return check_document(read_document(path), path.absolute().parent, engine)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return parse_document(content, str(path))


def check_document(document: Document, folder: Path | None, engine: EngineKind | None = None) -> CheckedSpec:
    """Without a `folder`, paths are left as they are and no model's configuration is read."""
    if not isinstance(document.data, dict):
        raise InputError(f"{document.name}: a spec is a YAML mapping with the key `models`")
    if engine:
        _set_engine(document.data, engine)
    spec = typed_spec(document, folder)
    shapes = {name: find_shape(model) if folder else None for name, model in spec.models.items()}
    for name, model in spec.models.items():
        if folder and model.folder and not shapes[name] and (fault := syntax_fault(model.folder)):
            raise _refusal(document, [Finding(Severity.ERROR, ("models", name, "source"), fault)])
        if model.engine.kind is EngineKind.CPU and not model.engine.kv_cache_size:
            model.engine.kv_cache_size = cpu_kv_cache_size(model, shapes[name])
    findings = [found for found in review(spec, shapes) if folder or found.severity is not Severity.NOTE]
    if errors := [finding for finding in findings if finding.severity is Severity.ERROR]:
        raise _refusal(document, errors)
    remarks = [f"{finding.severity}: {document.locate(finding.path)}: {finding.message}" for finding in findings]
    return CheckedSpec(spec, shapes, remarks)


def typed_spec(document: Document, folder: Path | None) -> Spec:
    """Before the rules that span sections."""
    try:
        return Spec.model_validate(document.data, context={"folder": folder} if folder else None)
    except ValidationError as invalid:
        raise _refusal(document, [_as_finding(error) for error in invalid.errors()]) from None


def _set_engine(data: dict[str, Any], kind: EngineKind) -> None:
    # Done before validation, because the other defaults depend on the kind.
    models = data.get("models")
    for model in models.values() if isinstance(models, dict) else ():
        if isinstance(model, dict) and isinstance(engine := model.get("engine") or {}, dict):
            model["engine"] = engine | {"kind": kind}


def _as_finding(error: ErrorDetails) -> Finding:
    path = tuple(part for part in error["loc"] if part != "[key]")
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    match error["type"]:
        case "unknown_key":
            path = (*path, error["ctx"]["key"])
        case "missing":
            message = "this key is required"
        case "model_type" | "dict_type":
            message = "should be a mapping of keys to values"
        case "string_pattern_mismatch":
            message = f"this name has a character that is not allowed; it must match {error['ctx']['pattern']}"
    return Finding(Severity.ERROR, path, message)


def _refusal(document: Document, errors: list[Finding]) -> InputError:
    lines = [f"{document.locate(error.path)}: {error.message}" for error in errors[:_MAX_ERRORS_SHOWN]]
    if len(errors) > len(lines):
        lines.append(f"and {len(errors) - len(lines)} more")
    return InputError("\n".join(lines))
