from dataclasses import fields

from orchestrator.launch.command import Site
from orchestrator.launch.ports import WorkerPorts
from tests.support.specs import load_offline

PORTS = WorkerPorts(*range(21000, 21000 + len(fields(WorkerPorts))))


def site_for(folder, **keys):
    model = load_offline(folder, **keys).spec.models["m"]
    return Site("m", model, "ns", model.source, "127.0.0.1", {"DYN_DISCOVERY_BACKEND": "file"})


def flags(command):
    return dict(word.removeprefix("--").partition("=")[::2] for word in command.arguments if word.startswith("--"))
