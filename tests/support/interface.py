"""The names that programs depend on, read from the code."""

import json
from functools import cache
from pathlib import Path

import typer

from orchestrator.cli import app
from orchestrator.control.api import control_pb2
from orchestrator.control.metrics import _Collector
from tests.support.control_plane import ControlPlane


@cache
def interface():
    return {
        "flags": [*_flags(typer.main.get_command(app), "trimtab")],
        "keys": [*_keys()],
        "grpc": [*_grpc()],
        "metrics": _metrics(),
    }


def _flags(command, path):
    yield from (f"{path} {name}" for parameter in command.params for name in parameter.opts if name.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _flags(inner, f"{path} {name}")


def _keys():
    """Of the spec, which are the chart's values too."""
    schema = json.loads(Path("helm/trimtab/values.schema.json").read_text())

    def below(node, path):
        if "$ref" in node:
            node = schema["definitions"][node["$ref"].rpartition("/")[2]]
        for name, inner in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from below(inner, f"{path}.{name}")
        others = (*node.get("anyOf", ()), *node.get("allOf", ()), *node.get("patternProperties", {}).values())
        for inner in (*others, node.get("additionalProperties"), node.get("items")):
            yield from below(inner, path) if isinstance(inner, dict) else ()

    return below(schema, "")


def _grpc():
    for method in control_pb2.DESCRIPTOR.services_by_name["Control"].methods:
        yield f"{method.name}({method.input_type.name}) {method.output_type.name}"
    for name, message in control_pb2.DESCRIPTOR.message_types_by_name.items():
        yield from (f"{name}.{field.name} = {field.number}, of type {field.type}" for field in message.fields)


def _metrics():
    plane = ControlPlane()
    plane.run(2)
    return [family.name for family in _Collector(plane.controller).collect()]
