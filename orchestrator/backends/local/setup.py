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
from orchestrator.backends.local.model_files import model_folder, versions_of, with_local_parts
from orchestrator.backends.local.preflight import fit_to_host
from orchestrator.errors import InputError, TrimtabError
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.load import CheckedSpec
from orchestrator.spec.model import Spec
from orchestrator.spec.timings import with_timings

_CONTROL_PORT_OFFSET, _METRICS_PORT_OFFSET = 1000, 1001


@dataclass(frozen=True)
class ControlOptions:
    host: str = LOOPBACK
    port: int = 0  # 0 picks one: 1000 above the API's, if that is free
    tls: Path | None = None
    metrics_port: int = 0  # likewise, 1001 above


@dataclass(frozen=True)
class Options:
    host: str = LOOPBACK
    port: int = 0  # 0 picks a free one
    logs: Path | None = None
    engine_python: Path | None = None
    control: ControlOptions = field(default_factory=ControlOptions)


@dataclass(frozen=True)
class ReadySpec:
    """A spec, with all that it needs on this machine."""

    checked: CheckedSpec
    spec: Spec  # fitted to this machine, and to the files on it
    folders: dict[str, Path]
    pythons: dict[EngineKind, Path]
    versions: dict[str, dict[str, str]]  # by model, and then by alias


@dataclass(frozen=True)
class Setup:
    first: ReadySpec
    host: Host
    options: Options  # with its ports
    envoy: Path
    logs: Path
    say: Callable[[str], None]


@contextmanager
def prepare(checked: CheckedSpec, options: Options, say: Callable[[str], None]) -> Iterator[Setup]:
    with ExitStack() as claims:
        port = claim_port(options.host, options.port, claims) if options.port else claim_free_port(claims)
        control = replace(
            options.control,
            port=_side_port(options, options.control.port, _CONTROL_PORT_OFFSET, "--control-port", claims),
            metrics_port=_side_port(
                options, options.control.metrics_port, _METRICS_PORT_OFFSET, "--metrics-port", claims
            ),
        )
        host = Host([], available_memory())
        first = make_ready(checked, host, options, say)
        envoy = envoy_program(say)
        yield Setup(first, host, replace(options, port=port, control=control), envoy, _log_folder(options.logs), say)


def make_ready(checked: CheckedSpec, host: Host, options: Options, say: Callable[[str], None]) -> ReadySpec:
    models = checked.spec.models
    for name, model in models.items():
        if model.engine.kind is EngineKind.MOCK:
            models[name] = with_timings(name, model)
    kinds = {model.engine.kind for model in models.values()}
    given = options.engine_python and given_python(options.engine_python)
    if EngineKind.GPU in kinds:
        host.gpus = host.gpus or find_gpus()
    spec = fit_to_host(checked, host, say)
    folders = {name: model_folder(name, model, say) for name, model in models.items()}
    local = {name: with_local_parts(name, model, say) for name, model in models.items()}
    pythons = {kind: given or engine_python(kind, say) for kind in kinds}
    versions = {name: versions_of(name, model) for name, model in models.items()}
    return ReadySpec(checked, spec.model_copy(update={"models": local}), folders, pythons, versions)


def _side_port(options: Options, chosen: int, offset: int, flag: str, claims: ExitStack) -> int:
    if chosen:
        return claim_port(options.control.host, chosen, claims, f"{flag} or --control-host")
    if options.port:
        with suppress(TrimtabError, OverflowError):
            return claim_port(options.control.host, options.port + offset, claims)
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
