"""Reads a spec's YAML, and remembers each key's line so that a finding can point at it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import yaml

from orchestrator.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # counted after aliases are expanded
DEEPEST_NESTING = 32
KeyPath = tuple[str | int, ...]
_MERGE_TAG = "tag:yaml.org,2002:merge"
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def locate(self, path: KeyPath) -> str:
        """`file:line: dotted.key`, with the line of the nearest key that the file has."""
        known = (self.lines[path[:length]] for length in range(len(path), 0, -1) if path[:length] in self.lines)
        line = next(known, None)
        place = f"{self.name}:{line}" if line else self.name
        return f"{place}: {'.'.join(map(str, path))}" if path else place


def parse_document(content: bytes, name: str) -> Document:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}: a spec may have at most {MAX_BYTES:,} bytes")
    document = Document(name)
    try:
        loader = _ShallowLoader(content)
        if root := loader.get_single_node():
            document.data = _Reader(document, loader).read(root, ())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{name}:{line}: {problem}{_hint(problem, content)}") from None
    except yaml.YAMLError:
        raise InputError(f"{name}: this is not text; save it as UTF-8") from None
    return document


def _hint(problem: str, content: bytes) -> str:
    if "'\\t'" in problem:
        return "; indent with spaces, not tabs"
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f"; line {line} has a no-break space, as text from a web page can; retype it" if found else ""


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _ShallowLoader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > DEEPEST_NESTING:
            raise _refusal(f"nested more than {DEEPEST_NESTING} deep", parent.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Reader:
    def __init__(self, document: Document, loader: yaml.SafeLoader) -> None:
        self._document = document
        self._loader = loader
        self._values = 0

    def read(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > DEEPEST_NESTING:
            limit = f"{MAX_VALUES:,} values or {DEEPEST_NESTING} levels"
            raise _refusal(f"with its aliases expanded, the spec has more than {limit}", node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        try:
            return self._loader.construct_object(node) if node.tag in _TYPED_TAGS else node.value
        except (ValueError, KeyError):
            raise _refusal(f"cannot read {node.value!r:.40}", node.start_mark) from None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a plain word", key.start_mark)
            if key.tag == _MERGE_TAG:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _refusal("<< takes a mapping", key.start_mark)
                    merged = self.read(source, path, depth) | merged
            elif key.value in own:
                raise _refusal(f"the key {key.value} is repeated; keep one", key.start_mark)
            else:
                # Keys stay text, so that a model may be called `1.5` or `no`.
                self._document.lines[*path, key.value] = key.start_mark.line + 1
                own[key.value] = self.read(value, (*path, key.value), depth)
        return merged | own


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    path: KeyPath
    message: str


def error(message: str, *path: str | int) -> Finding:
    return Finding(Severity.ERROR, path, message)


def warning(message: str, *path: str | int) -> Finding:
    return Finding(Severity.WARNING, path, message)


def note(message: str, *path: str | int) -> Finding:
    return Finding(Severity.NOTE, path, message)
