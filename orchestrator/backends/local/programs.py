"""Launch commands, completed with what only this machine knows: interpreters, folders and devices."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import aiohttp
from platformdirs import user_cache_path

import orchestrator
from orchestrator.backends.certificates import FRONTEND, identity_in
from orchestrator.backends.local.child import Program
from orchestrator.backends.local.host import LOOPBACK
from orchestrator.backends.local.setup import Options
from orchestrator.backends.probes import Probes
from orchestrator.launch.command import Command, Site, dynamo_environment
from orchestrator.launch.worker import UNREGISTER_GRACE_S
from orchestrator.shared.addresses import http_url, reachable
from orchestrator.shared.worker_api import DEPLOYMENT_TOKEN, WORKER_PACKAGE
from orchestrator.spec.choices import EngineKind
from router.gateway import ENVOY_FLAGS, SidecarSockets, bootstrap

_SOCKETS = ("supervisor", "xds", "records")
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
    """With the two packages that it imports, as `docker/add-worker.sh` does for an image."""
    ours, path = Path(orchestrator.__file__).parent, scratch / "path"
    shutil.copytree(ours / "worker", path / WORKER_PACKAGE)
    for name in ("shared", "sources"):
        shutil.copytree(ours / name, path / "orchestrator" / name)
    shutil.copy(ours / "__init__.py", path / "orchestrator")


def engine_environment(python: Path, scratch: Path, settings: Mapping[str, str]) -> dict[str, str]:
    """For a process of the engine's Python, which finds the worker package that was copied to `scratch`."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    environment["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # vLLM runs its own ninja
    environment["TMPDIR"] = str(scratch)  # so that what a killed process leaves goes with that folder
    environment |= {**settings, **_own_log_level()}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch / "path"), environment.get("PYTHONPATH")]))
    return environment


def _own_log_level() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ.keys() & {"DYN_LOG"}}


class Programs:
    def __init__(self, scratch: Path, probes: Probes, events: Mapping[str, str]) -> None:
        """Only this user can open `scratch`, which has the certificates."""
        self.probes, self.scratch = probes, scratch
        self.socket, self._xds_socket, self.records_socket = (scratch / f"{name}.sock" for name in _SOCKETS)
        self._sidecar_sockets = SidecarSockets.beginning_with(f"{scratch}/")
        self.frontend_identity = identity_in(scratch, FRONTEND)
        self.discovery = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(scratch / "discovery"), **events}
        # Dynamo can put TLS before a worker's requests too, but a frontend then spins a core once it has lost a worker.
        self.discovery[DEPLOYMENT_TOKEN] = secrets.token_urlsafe()
        copy_worker_package(scratch)

    def gateway(self, envoy: Path, url: str) -> Program:
        config = bootstrap({"pipe": {"path": str(self._xds_socket)}}, None, None, self._sidecar_sockets)
        argv = [str(envoy), *ENVOY_FLAGS, "--config-yaml", json.dumps(config)]
        is_ready, answers = partial(self.probes.healthy, url, "/live"), partial(self.probes.answers, url)
        return Program(argv, os.environ, is_ready, lambda: _EXIT_S, answers)

    def sidecar(self) -> Program:
        async def answers(status: int | None = None) -> bool:
            with suppress(aiohttp.ClientError, TimeoutError):
                answered, _ = await self.ask_sidecar("/health", timeout_s=2)
                return status in (None, answered)
            return False

        argv = [
            sys.executable,
            "-P",
            "-m",
            "orchestrator.gateway.sidecar",
            f"{self.scratch}/",
            str(self.records_socket),
        ]
        return Program(argv, os.environ, partial(answers, 200), lambda: _EXIT_S, answers)

    async def ask_sidecar(self, path: str, timeout_s: float) -> tuple[int, str]:
        connector, timeout = aiohttp.UnixConnector(self._sidecar_sockets.questions), aiohttp.ClientTimeout(timeout_s)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.get(f"http://sidecar{path}") as answer,
        ):
            return answer.status, await answer.text()

    def controller(self, options: Options, state_folder: Path, began_s: float) -> Program:
        control, file = options.control, self.scratch / "controller.json"
        settings = {"socket": self.socket, "records": self.records_socket, "certificates": self.scratch}
        state = {"state_folder": state_folder, "began_s": began_s}
        gateway = {"xds": self._xds_socket, "host": options.host, "port": options.port}
        file.write_text(json.dumps({**settings, **state, **asdict(control), "gateway": gateway}, default=str))
        argv = [sys.executable, "-P", "-m", "orchestrator.control.local", str(file)]
        environment = os.environ | dynamo_environment(LOOPBACK, self.discovery) | _own_log_level()
        listens = partial(self.probes.listens, reachable(control.host), control.metrics_port)
        answers = partial(self.probes.answers, http_url(control.host, control.metrics_port))
        return Program(argv, environment, listens, lambda: _EXIT_S, answers)

    def in_engine(
        self, python: Path, site: Callable[[], Site], command: Command, url: str, devices: Sequence[str] = ()
    ) -> Program:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}
        is_cpu = site().model.engine.kind is EngineKind.CPU  # whose compile cache would otherwise be in TMPDIR
        kept = {"TORCHINDUCTOR_CACHE_DIR": str(user_cache_path("trimtab") / "inductor")} if is_cpu else {}
        return Program(
            [str(python), "-P", *command.arguments],
            engine_environment(python, self.scratch, {**kept, **command.environment, **visible}),
            partial(self.probes.healthy, url),
            lambda: UNREGISTER_GRACE_S + site().model.engine.drain_timeout + _EXIT_S,
            partial(self.probes.answers, url),
        )
