"""`trimtab check`, `render` and `doctor`: what can be known of a spec and a machine before anything serves."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Engine, EnginePython, Json, SpecFile
from orchestrator.errors import TrimtabError


def check(
    spec: SpecFile,
    engine: Engine = None,
    as_json: Json = False,
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Say what an upgrade from this spec restarts and drops.")
    ] = None,
) -> None:
    """Find what would fail or disappoint, before anything starts."""
    from orchestrator.backends.kubernetes import changes
    from orchestrator.backends.kubernetes.objects import review_pods
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.report.capacity import capacity, capacity_tables
    from orchestrator.spec.load import check_document, read_document

    document = read_document(spec)
    checked = check_document(document, spec.absolute().parent, engine)
    remarks = [*checked.remarks, *review_pods(document, checked.spec)]
    models = capacity(checked)
    upgrade, effects = {}, []
    if against:  # its paths are taken from the same folder, since it is most often a copy
        old = check_document(read_document(against), spec.absolute().parent, engine).spec
        restarts = list(changes.restarts(old, checked.spec))
        drops = list(changes.drops(old, checked.spec, restarts))
        upgrade = {"restarts": [one._asdict() for one in restarts], "drops": [one._asdict() for one in drops]}
        effects = ([*map(str, restarts)] or ["Nothing restarts."]) + ([*map(str, drops)] or ["No cache is dropped."])
    if as_json:
        print_json({"models": models, "remarks": remarks, **upgrade})
        return
    for table in capacity_tables(models):
        results.print(table)
    for line in [*remarks, *effects, f"{spec} can work."]:
        results.print(line, soft_wrap=True)


def render(
    spec: SpecFile,
    release: Annotated[str, typer.Option(help="The Helm release's name.")] = "trimtab",
    namespace: Annotated[str, typer.Option(help="Its namespace.")] = "default",
    as_json: Json = False,
) -> None:
    """Print the Kubernetes objects that the controller would apply."""
    import json

    import yaml

    from orchestrator.backends.kubernetes.names import Release
    from orchestrator.backends.kubernetes.objects import desired_state
    from orchestrator.cli.terminal import print_json, say
    from orchestrator.spec.load import read_document

    desired = desired_state(read_document(spec), Release(release, namespace))
    for remark in desired.remarks:
        say(remark)
    objects = json.loads(json.dumps(desired.objects()))  # without shared parts, which YAML would write as aliases
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(yaml.safe_dump_all(objects, sort_keys=False, width=200), end="")


def doctor(engine_python: EnginePython = None, as_json: Json = False) -> None:
    """Check that a gpu worker can start here: driver, compiler, extensions and versions."""
    from dataclasses import asdict

    from orchestrator.backends.local.doctor import examine
    from orchestrator.cli.terminal import print_json, results, say

    findings = examine(engine_python, say)
    if as_json:
        print_json({"checks": [asdict(seen) for seen in findings]})
    else:
        for seen in findings:
            results.print(f"{seen.verdict:<9}{seen.name}: {seen.detail}", soft_wrap=True)
    if failed := [seen.name for seen in findings if seen.verdict == "fail"]:
        raise TrimtabError(f"A gpu worker cannot start here. Failed: {', '.join(failed)}")
