"""`trimtab check`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Engine, Json, SpecFile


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
    from orchestrator.backends.kubernetes.review import review_pods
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
