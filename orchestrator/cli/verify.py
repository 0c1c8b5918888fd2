"""`trimtab verify`."""

from orchestrator.cli.options import CONTROLLER, Authority, ControllerAddress, Json, ModelChoice
from orchestrator.errors import TrimtabError

_TIMEOUT_S = 600


def verify(
    model: ModelChoice = None, controller: ControllerAddress = CONTROLLER, ca: Authority = None, as_json: Json = False
) -> None:
    """Prove with real requests that routing, caches and transfers work. Safe beside live traffic."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient

    checks = ControlClient(controller, ca).call("Verify", _TIMEOUT_S, model=model)["checks"]
    if as_json:
        print_json({"checks": checks})
    else:
        for check in checks:
            line = f"{check['verdict']:<12}{check['model']}: {check['name']}: {check['detail']}. {check['remedy']}"
            results.print(line.rstrip(), soft_wrap=True)
    if failed := sum(check["verdict"] == "fail" for check in checks):
        raise TrimtabError(f"{failed} of {len(checks)} checks failed")
