"""`trimtab up` and `demo`: the commands that serve on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Engine, EnginePython, Json, Out, SpecFile


def up(
    spec: SpecFile,
    engine: Engine = None,
    port: Annotated[int, typer.Option(min=0, max=65_000, help="The API's port. 0 picks a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Address to listen on. Off loopback, the spec needs `gateway.keysFile` or `anonymous`.")
    ] = "127.0.0.1",
    logs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for usage, pins and logs. One for each spec if absent.")
    ] = None,
    engine_python: EnginePython = None,
    advisory: Annotated[bool, typer.Option("--advisory", help="Decide and show, but resize nothing.")] = False,
    control_port: Annotated[int, typer.Option(min=0, max=65_535, help="0 is 1000 above --port, or a free one.")] = 0,
    control_host: Annotated[str, typer.Option(help="Off loopback, TRIMTAB_TOKEN must be set.")] = "127.0.0.1",
    control_tls: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder with tls.crt and tls.key.")] = None,
    metrics_port: Annotated[int, typer.Option(min=0, max=65_535, help="0 is 1001 above --port, or a free one.")] = 0,
) -> None:
    """Serve on this machine until Ctrl-C. Changes to the spec's file are applied."""
    import os

    from orchestrator.backends.key_text import read_key_file
    from orchestrator.backends.local.reload import follow_spec, version_of
    from orchestrator.backends.local.setup import ControlOptions, Options
    from orchestrator.backends.local.supervisor import Supervisor
    from orchestrator.cli.serving import serve
    from orchestrator.cli.terminal import results
    from orchestrator.control.api.server import Listener
    from orchestrator.errors import InputError
    from orchestrator.gateway.keys import read_keys
    from orchestrator.shared.addresses import host_port, http_url, is_loopback, reachable
    from orchestrator.spec.load import CheckedSpec, load_spec

    async def announce_and_wait(supervisor: Supervisor) -> None:
        control = supervisor.setup.options.control
        results.print(f"The controller is at {host_port(reachable(control.host), control.port)}", soft_wrap=True)
        results.print(f"Metrics are at {http_url(control.host, control.metrics_port)}/metrics", soft_wrap=True)
        for name, model in supervisor.spec.models.items():
            kind = model.engine.kind
            note = "; timing is simulated and the text is meaningless" if kind == "mock" else ""
            name = f"{model.variant_of}, from {name}," if model.variant_of else name
            results.print(f"Serving {name} at {supervisor.url}/v1 ({kind} engine{note})", soft_wrap=True)
        await follow_spec(spec, version, load, supervisor)

    def load() -> CheckedSpec:
        checked = load_spec(spec, engine)
        checked.spec.advisory |= advisory
        gateway = checked.spec.gateway
        if gateway.keys_secret and not gateway.keys_file:
            raise InputError("gateway.keysSecret: on one machine the keys come from keysFile")
        if not (is_loopback(host) or gateway.may_face_a_network):
            raise InputError(
                f"On {host} anyone could use the API; set gateway.keysFile, or gateway.anonymous: true if that is meant"
            )
        # A file that is in use is the controller's to judge, and holds up no change of the spec.
        if gateway.keys_file and gateway.keys_file not in key_files:
            keyring = read_keys(read_key_file(gateway.keys_file), known_clients=gateway.clients)
            if keyring.faults and not keyring.keys:
                raise InputError(keyring.faults[0])
            keyless = sorted(gateway.clients.keys() - keyring.keys.keys())
            checked.remarks.extend(f"warning: gateway.clients.{name}: no key has this name" for name in keyless)
            key_files.add(gateway.keys_file)
        return checked

    key_files: set[Path] = set()
    version, checked = version_of(spec), load()
    Listener(control_host, control_port, os.environ.get("TRIMTAB_TOKEN"), control_tls).check()
    control = ControlOptions(control_host, control_port, control_tls and control_tls.absolute(), metrics_port)
    serve(checked, spec, Options(host, port, logs, engine_python, control), announce_and_wait)


def demo(out: Out = Path("trimtab-demo"), engine_python: EnginePython = None, as_json: Json = False) -> None:
    """Watch mock pools follow a wave of load. Needs no GPU: timing is simulated."""
    from orchestrator.backends.local.setup import Options
    from orchestrator.backends.local.state import FileStateStore
    from orchestrator.cli.demo_scene import Scene, demo_spec
    from orchestrator.cli.runs import publish
    from orchestrator.cli.serving import serve
    from orchestrator.cli.terminal import say
    from orchestrator.errors import TrimtabError
    from orchestrator.report.result import make_folder
    from orchestrator.report.words import ENGINE_NOTES

    make_folder(out)
    FileStateStore(out / "logs").clear()  # or the autoscaler would go on from the last demo
    say(f"This demo runs {ENGINE_NOTES['mock']}.")
    scene = Scene()
    serve(demo_spec(out), out, Options(logs=out / "logs", engine_python=engine_python), scene.play, scene.view)
    if scene.run is None:
        raise TrimtabError("Stopped before any load was sent")
    result = publish(scene.run, "a wave of load on mock pools", out, as_json=as_json)
    if result["failed"]:
        raise TrimtabError(f"{result['failed']} requests failed; the logs are in {out / 'logs'}")
