"""`trimtab doctor`."""

from orchestrator.cli.options import EnginePython, Json
from orchestrator.errors import TrimtabError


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
