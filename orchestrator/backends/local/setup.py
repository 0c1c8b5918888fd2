"""Gets this machine ready for a spec, quickest refusals first, and starts no process that would stay."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from platformdirs import user_log_path

from orchestrator.backends.local.engine_env import engine_python, envoy_program, given_python
from orchestrator.backends.local.host import LOOPBACK, Host, available_memory, claim_free_port, claim_port, find_gpus
from orchestrator.backends.local.model_files import model_folder, with_local_parts
from orchestrator.backends.local.preflight import fit_to_host
from orchestrator.errors import InputError, TrimtabError
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.gpu_timings import with_gpu_timings
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.model import Spec

_CONTROL_PORT_OFFSET = 1000


@dataclass(frozen=True)
class ControlOptions:
    host: str = LOOPBACK
    port: int = 0  # 0 picks one: 1000 above the API's, if that is free
    tls: Path | None = None


@dataclass(frozen=True)
class Options:
    host: str = LOOPBACK
    port: int = 0  # 0 picks a free one
    logs: Path | None = None
    engine_python: Path | None = None
    control: ControlOptions = field(default_factory=ControlOptions)


@dataclass(frozen=True)
class Setup:
    checked: CheckedSpec
    spec: Spec  # fitted to this machine, and to the files on it
    host: Host
    listen_host: str
    port: int
    ports: dict[str, int]  # of each model's frontend
    batch_ports: dict[str, int]
    envoy: Path | None
    control: ControlOptions  # with its port
    folders: dict[str, Path]
    pythons: dict[EngineKind, Path]
    logs: Path
    say: Callable[[str], None]


@contextmanager
def prepare(checked: CheckedSpec, options: Options, say: Callable[[str], None]) -> Iterator[Setup]:
    models = checked.spec.models
    for name, model in models.items():
        if model.engine.kind is EngineKind.MOCK:
            models[name] = with_gpu_timings(name, model)
    kinds = {model.engine.kind for model in models.values()}
    given = options.engine_python and given_python(options.engine_python)
    with ExitStack() as claims:
        port = claim_port(options.host, options.port, claims) if options.port else claim_free_port(claims)
        ports = {name: claim_free_port(claims) if checked.spec.gateway else port for name in models}
        batch_ports = {name: claim_free_port(claims) for name, model in models.items() if model.batch}
        control = replace(options.control, port=_control_port(options, claims))
        host = Host(find_gpus() if EngineKind.GPU in kinds else [], available_memory())
        spec = fit_to_host(checked, host, say)
        folders = {name: model_folder(name, model, say) for name, model in models.items()}
        local = {name: with_local_parts(name, model, say) for name, model in models.items()}
        pythons = {kind: given or engine_python(kind, say) for kind in kinds}
        envoy = envoy_program(say) if spec.gateway else None
        yield Setup(
            checked=checked,
            spec=spec.model_copy(update={"models": local}),
            host=host,
            listen_host=options.host,
            port=port,
            ports=ports,
            batch_ports=batch_ports,
            envoy=envoy,
            control=control,
            folders=folders,
            pythons=pythons,
            logs=_log_folder(options.logs),
            say=say,
        )


def _control_port(options: Options, claims: ExitStack) -> int:
    control = options.control
    if control.port:
        return claim_port(control.host, control.port, claims, "--control-port or --control-host")
    if options.port:
        with suppress(TrimtabError, OverflowError):
            return claim_port(control.host, options.port + _CONTROL_PORT_OFFSET, claims)
    return claim_free_port(claims)


def _log_folder(chosen: Path | None) -> Path:
    if chosen is None:
        # Not `ensure_exists`, which refuses a home that others can write to, as a container's often is.
        (parent := user_log_path("trimtab")).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    try:
        chosen.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {chosen}: {error.strerror}") from None
    return chosen.absolute()
