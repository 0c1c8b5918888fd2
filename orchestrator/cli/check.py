"""`trimtab check`."""

from orchestrator.cli.options import Engine, Json, SpecFile


def check(spec: SpecFile, engine: Engine = None, as_json: Json = False) -> None:
    """Find what would fail or disappoint, before anything starts."""
    from orchestrator.backends.kubernetes.review import review_pods
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.report.capacity import capacity, capacity_tables
    from orchestrator.spec.load import check_document, read_document

    document = read_document(spec)
    checked = check_document(document, spec.absolute().parent, engine)
    remarks = [*checked.remarks, *review_pods(document, checked.spec)]
    models = capacity(checked)
    if as_json:
        print_json({"models": models, "remarks": remarks})
        return
    for table in capacity_tables(models):
        results.print(table)
    for line in [*remarks, f"{spec} can work."]:
        results.print(line, soft_wrap=True)
