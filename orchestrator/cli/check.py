"""`trimtab check`."""

from orchestrator.cli.options import Engine, Json, SpecFile


def check(spec: SpecFile, engine: Engine = None, as_json: Json = False) -> None:
    """Find what would fail or disappoint, before anything starts."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.report.capacity import capacity, capacity_tables
    from orchestrator.spec.load import load_spec

    checked = load_spec(spec, engine)
    models = capacity(checked)
    if as_json:
        print_json({"models": models, "remarks": checked.remarks})
        return
    for table in capacity_tables(models):
        results.print(table)
    for line in [*checked.remarks, f"{spec} can work."]:
        results.print(line, soft_wrap=True)
