"""Gets this machine ready for a spec, quickest refusals first, and starts no process that would stay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.backends.local.engine_env import engine_python, envoy_program, given_python
from orchestrator.backends.local.host import LOOPBACK, Host, available_memory, claim_free_port, claim_port, find_gpus
from orchestrator.backends.local.model_files import model_folder, versions_of, with_local_parts
from orchestrator.backends.local.preflight import fit_to_host
from orchestrator.backends.local.state import chosen_folder, own_folder
from orchestrator.errors import TrimtabError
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
    logs: Path | None = None  # and state; a folder of the spec's own if absent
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
def prepare(checked: CheckedSpec, spec_file: Path, options: Options, say: Callable[[str], None]) -> Iterator[Setup]:
    with ExitStack() as claims:
        port = claim_port(options.host, options.port, claims) if options.port else claim_free_port(claims)
        control = replace(
            options.control,
            port=_side_port(options, options.control.port, _CONTROL_PORT_OFFSET, "--control-port", claims),
            metrics_port=_side_port(
                options, options.control.metrics_port, _METRICS_PORT_OFFSET, "--metrics-port", claims
            ),
        )
        engines = [str(model.engine.kind) for model in checked.spec.models.values()]
        logs = chosen_folder(options.logs, claims) if options.logs else own_folder(spec_file, engines, port, claims)
        host = Host([], available_memory())
        first = make_ready(checked, host, options, say)
        envoy = envoy_program(say)
        yield Setup(first, host, replace(options, port=port, control=control), envoy, logs, say)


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
