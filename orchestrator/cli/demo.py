"""`trimtab demo`."""

from pathlib import Path

from orchestrator.cli.options import EnginePython, Json, Out


def demo(out: Out = Path("trimtab-demo"), engine_python: EnginePython = None, as_json: Json = False) -> None:
    """Watch mock pools follow a wave of load. Needs no GPU: timing is simulated."""
    from orchestrator.backends.local.setup import Options
    from orchestrator.backends.local.state import Memory
    from orchestrator.cli.demo_scene import Scene, demo_spec
    from orchestrator.cli.outcome import publish
    from orchestrator.cli.serving import serve
    from orchestrator.cli.terminal import say
    from orchestrator.errors import TrimtabError
    from orchestrator.report.result import make_folder
    from orchestrator.report.words import ENGINE_NOTES

    make_folder(out)
    Memory(out / "logs").forget()  # or the autoscaler would go on from the last demo
    say(f"This demo runs {ENGINE_NOTES['mock']}.")
    scene = Scene()
    serve(demo_spec(out), out, Options(logs=out / "logs", engine_python=engine_python), scene.play, scene.view)
    if scene.run is None:
        raise TrimtabError("Stopped before any load was sent")
    result = publish(scene.run, "a wave of load on mock pools", out, as_json=as_json)
    if result["failed"]:
        raise TrimtabError(f"{result['failed']} requests failed; the logs are in {out / 'logs'}")
