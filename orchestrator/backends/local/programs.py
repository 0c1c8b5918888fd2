"""Launch commands, completed with what only this machine knows: interpreters, folders and devices."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import orchestrator.worker
from orchestrator.backends.local.child import Program
from orchestrator.backends.local.host import LOOPBACK
from orchestrator.backends.local.pool import WorkerProcess
from orchestrator.backends.local.setup import Setup
from orchestrator.backends.probes import Probes
from orchestrator.launch.command import WORKER_PACKAGE, Command, Site, dynamo_environment
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.worker import UNREGISTER_GRACE_S, worker_command
from orchestrator.pools import Role
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.shape import ModelShape
from orchestrator.worker.addresses import reachable
from router.gateway import bootstrap

_EXIT_S = 30  # what a drained process gets to shut its engine down
# The first would have torch compiled anew at every start; the others would mix our packages into the engine's.
_NOT_INHERITED = (
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONPATH",
    "PYTHONHOME",
    "VIRTUAL_ENV",
    "DYN_SYSTEM_PORT",
    "TRIMTAB_TOKEN",
)


def copy_worker_package(scratch: Path) -> None:
    shutil.copytree(Path(orchestrator.worker.__file__).parent, scratch / "path" / WORKER_PACKAGE)


def engine_environment(python: Path, scratch: Path, settings: Mapping[str, str]) -> dict[str, str]:
    """For a process of the engine's Python, which finds the worker package that was copied to `scratch`."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # vLLM runs its own ninja
    environment |= settings
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch / "path"), environment.get("PYTHONPATH")]))
    return environment


class Programs:
    def __init__(self, scratch: Path, pythons: Mapping[EngineKind, Path], probes: Probes) -> None:
        self.socket = scratch / "supervisor.sock"
        self._xds_socket = scratch / "xds.sock"
        self.discovery = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(scratch / "discovery")}
        self._scratch, self._pythons, self._probes = scratch, pythons, probes
        copy_worker_package(scratch)

    def frontend(self, site: Site, host: str, port: int, url: str) -> Program:
        return self._in_engine(site, frontend_command(site, host, port), url, {})

    def worker(
        self, site: Site, role: Role, shape: ModelShape | None, worker: WorkerProcess, devices: list[str]
    ) -> Program:
        assert worker.ports
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}
        command = worker_command(site, role, worker.ports, shape)
        return self._in_engine(site, command, worker.url, visible)

    def gateway(self, envoy: Path, url: str) -> Program:
        config = json.dumps(bootstrap({"pipe": {"path": str(self._xds_socket)}}, None, None))
        argv = [str(envoy), "--disable-hot-restart", "--concurrency", "2", "--config-yaml", config]
        return Program(argv, os.environ, partial(self._probes.healthy, url), _EXIT_S)

    def controller(self, setup: Setup) -> Program:
        control, file = setup.control, self._scratch / "controller.json"
        settings = {"spec": setup.spec.to_json(), "socket": self.socket, **asdict(control)}
        settings["gateway"] = {"xds": self._xds_socket, "host": setup.listen_host, "port": setup.port}
        file.write_text(json.dumps(settings, default=str))
        argv = [sys.executable, "-P", "-m", "orchestrator.control.local", str(file)]
        environment = os.environ | dynamo_environment(LOOPBACK, self.discovery)
        return Program(argv, environment, partial(self._probes.listens, reachable(control.host), control.port), _EXIT_S)

    def _in_engine(self, site: Site, command: Command, url: str, extra: dict[str, str]) -> Program:
        python = self._pythons[site.model.engine.kind]
        environment = engine_environment(python, self._scratch, {**command.environment, **extra})
        timeout_s = UNREGISTER_GRACE_S + site.model.engine.drain_timeout + _EXIT_S
        return Program(
            [str(python), "-P", *command.arguments],
            environment,
            partial(self._probes.healthy, url),
            timeout_s,
            partial(self._probes.answers, url),
        )
