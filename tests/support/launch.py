from dataclasses import fields

from orchestrator.launch.command import Site, WorkerPorts
from orchestrator.spec.load import load_spec
from tests.support.specs import CONFIG_8B, offline_model, write_spec

PORTS = WorkerPorts(*range(21000, 21000 + len(fields(WorkerPorts))))


def site_for(folder, config=CONFIG_8B, **keys):
    model = load_spec(write_spec(folder, source=offline_model(folder, config), **keys)).spec.models["m"]
    return Site("m", model, "ns", model.source, "127.0.0.1", {"DYN_DISCOVERY_BACKEND": "file"})


def flags(command):
    return dict(word.removeprefix("--").partition("=")[::2] for word in command.arguments if word.startswith("--"))
