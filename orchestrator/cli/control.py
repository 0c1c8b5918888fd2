"""The commands that watch and steer a running controller. The token comes from TRIMTAB_TOKEN."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import CONTROLLER, Authority, ControllerAddress, Json, ModelChoice, seconds_of
from orchestrator.errors import InputError, TrimtabError

_WATCH_S = 2
_TIMEOUT_S = 600


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it, until Ctrl-C.")] = False,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is a problem.")] = False,
) -> None:
    """Show pools, latency, cache hits and the last decisions."""
    import json

    from orchestrator.cli.terminal import results, say
    from orchestrator.control.api.client import ControlClient

    if check and watch:
        raise InputError("Give either --check or --watch")
    client = ControlClient(controller, ca)
    seen = client.call("GetStatus", with_cache_hits=True)
    if not watch:
        _show(seen, as_json=as_json)
        raise typer.Exit(1 if check and seen["problems"] else 0)
    with suppress(KeyboardInterrupt):
        while True:
            if as_json:
                print(json.dumps(seen), flush=True)
            else:
                results.clear()
                _show(seen, as_json=False)
            while True:
                time.sleep(_WATCH_S)
                try:
                    seen = client.call("GetStatus", with_cache_hits=True)
                    break
                except TrimtabError as error:  # it may be restarting
                    say(str(error))


def pin(
    sizes: Annotated[list[str] | None, typer.Argument(metavar="[POOL=SIZE]...", help="Like prefill=4.")] = None,
    ratio: Annotated[str | None, typer.Option(metavar="P:D", help="Scale prefill and decode in this ratio.")] = None,
    lasting: Annotated[str | None, typer.Option("--for", metavar="TIME", help="Unpin after this long.")] = None,
    model: ModelChoice = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Fix a pool's size, or the ratio of prefill to decode."""
    words = " ".join(sizes or ())
    if ratio and not words and (parts := re.fullmatch(r"\s*(\d{1,6})\s*:\s*(\d{1,6})\s*", ratio)):
        pools = {"prefill": int(parts[1]), "decode": int(parts[2])}
    elif not ratio and re.fullmatch(r"([a-zA-Z]+[= ]\d{1,6}\b[ ,]*)+", words):
        pools = {role: int(size) for role, size in re.findall(r"([a-zA-Z]+)[= ](\d+)", words)}
    else:
        raise InputError("Give either sizes, like `prefill=4 decode=8`, or `--ratio 1:2`")
    fields = {"model": model, "pools": pools, "is_ratio": bool(ratio), "for_s": seconds_of("--for", lasting)}
    _command("Pin", controller, ca, as_json=as_json, **fields)


def unpin(
    pools: Annotated[list[str] | None, typer.Argument(metavar="[POOL]...", help="All, if none is named.")] = None,
    model: ModelChoice = None,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Give pinned pools back to the autoscaler."""
    _command("Unpin", controller, ca, as_json=as_json, model=model, roles=pools)


def pause(controller: ControllerAddress = CONTROLLER, ca: Authority = None, as_json: Json = False) -> None:
    """Keep every pool at its size. Pins still apply."""
    _command("Pause", controller, ca, as_json=as_json)


def resume(controller: ControllerAddress = CONTROLLER, ca: Authority = None, as_json: Json = False) -> None:
    """Let the autoscaler act again."""
    _command("Resume", controller, ca, as_json=as_json)


def purge(
    model: ModelChoice = None, controller: ControllerAddress = CONTROLLER, ca: Authority = None, as_json: Json = False
) -> None:
    """Empty the RAM, disk and shared tiers of the running workers."""
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.control.api.client import ControlClient

    purged = ControlClient(controller, ca).call("Purge", 620, model=model)
    if as_json:
        print_json(purged)
    else:
        results.print(f"{purged['workers']} workers deleted {purged['files']:,} files")


def _command(method: str, controller: str, ca: Path | None, *, as_json: bool, **fields: Any) -> None:
    from orchestrator.control.api.client import ControlClient

    _show(ControlClient(controller, ca).call(method, **fields), as_json=as_json)


def _show(seen: Mapping[str, Any], *, as_json: bool) -> None:
    from orchestrator.cli.terminal import print_json, results
    from orchestrator.report.status import status_view

    if as_json:
        print_json(seen)
    else:
        results.print(*status_view(seen), sep="\n")


def rollout(
    variant: Annotated[str, typer.Argument(help="A model of the spec that has `variantOf`.")],
    steps: Annotated[
        str, typer.Option(metavar="PERCENTS", help="Its share of the traffic, step by step.")
    ] = "10,50,100",
    hold: Annotated[str, typer.Option(metavar="TIME", help="How long each step is watched.")] = "5m",
    wait: Annotated[bool, typer.Option(help="Follow it to its end. Ctrl-C leaves it running.")] = True,
    abort: Annotated[bool, typer.Option("--abort", help="Go back to the share that it had before.")] = False,
    controller: ControllerAddress = CONTROLLER,
    ca: Authority = None,
    as_json: Json = False,
) -> None:
    """Move traffic to a variant in steps, and back if it does badly."""
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.control.api.client import ControlClient

    if not re.fullmatch(r"(\s*\d{1,3}(\.\d+)?\s*%?\s*(,|$))+", steps):
        raise InputError("--steps: write percentages, like 10,50,100")
    shares = [float(step) / 100 for step in re.findall(r"[\d.]+", steps)]
    client = ControlClient(controller, ca)
    status = client.call("Rollout", variant=variant, steps=shares, hold_s=seconds_of("--hold", hold), abort=abort)
    told = None
    while (state := status["models"].get(variant, {}).get("rollout")) and wait and state["is_running"]:
        if told != state["text"]:
            say(told := state["text"])
        time.sleep(1)
        with suppress(TrimtabError):  # the next controller goes on with it
            status = seen if (seen := client.call("GetStatus"))["models"] else status
    if not state:
        raise TrimtabError(f"The spec of {variant} has changed, which ends its rollout")
    if as_json:
        print_json(state)
    else:
        results.print(state["text"], soft_wrap=True)
    if state["phase"] == "rolled back" and not abort:
        raise typer.Exit(1)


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
