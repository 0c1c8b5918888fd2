"""`trimtab rollout`."""

import re
import time
from contextlib import suppress
from typing import Annotated

import typer

from orchestrator.cli.options import CONTROLLER, Authority, ControllerAddress, Json, seconds_of
from orchestrator.errors import InputError, TrimtabError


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
