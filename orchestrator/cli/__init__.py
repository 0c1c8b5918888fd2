"""The `trimtab` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import batch, bench, check, control, distill, plan, record, semantic_ids, simulate, up, usage
from orchestrator.errors import TrimtabError

app = typer.Typer(
    help="Disaggregated LLM serving: prefill and decode pools that hold your latency SLOs on the fewest GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS = (up.demo, up.up, check.check, check.render, simulate.simulate, plan.plan, bench.bench, batch.batch)
_CONTROL_COMMANDS = (control.status, control.pin, control.unpin, control.pause, control.resume, control.purge)
for command in (
    *_COMMANDS,
    *_CONTROL_COMMANDS,
    usage.usage,
    usage.requests,
    usage.report,
    record.record,
    control.rollout,
    control.verify,
    check.doctor,
    distill.distill,
):
    app.command()(command)
app.add_typer(semantic_ids.app, name="semantic-ids")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"trimtab {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="trimtab")
    except TrimtabError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
