"""`trimtab batch`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.options import Json, Url, seconds_of
from orchestrator.errors import InputError, TrimtabError


def batch(
    url: Url,
    input_file: Annotated[Path, Option("--input", metavar="FILE", help="Requests, in OpenAI's batch format.")],
    output: Annotated[Path, Option(metavar="FILE", help="Answers. Run again with the same one to go on.")],
    schema: Annotated[Path | None, Option(metavar="FILE", help="A JSON schema that every answer must fit.")] = None,
    attempts: Annotated[int, Option(min=1, help="Per row, while the endpoint is busy or away.")] = 10,
    ttft: Annotated[str | None, Option(metavar="TIME", help="Live target, if the endpoint does not state it.")] = None,
    itl: Annotated[str | None, Option(metavar="TIME", help="The same.")] = None,
    as_json: Json = False,
) -> None:
    """Run a resumable batch job that yields to live traffic. The key comes from OPENAI_API_KEY."""
    import asyncio
    import gc
    import math
    import time

    import uvloop

    from orchestrator.batch.job import Job, run_job
    from orchestrator.batch.journal import errors_path, job_path, journal
    from orchestrator.batch.pacing import LiveTargets, Pacer
    from orchestrator.batch.rows import survey
    from orchestrator.batch.schema import AnswerSchema
    from orchestrator.cli.terminal import Interruption, print_json, progress_bar, results, say
    from orchestrator.traffic.endpoint import allow_many_connections, api_root

    if input_file.resolve() in (path.resolve() for path in (output, errors_path(output), job_path(output))):
        raise InputError(f"--output: this job would write over its input; copy {input_file} to another name")
    root, answer_schema, pacer = api_root(url), AnswerSchema(schema) if schema else None, Pacer()
    if ttft or itl:
        pacer.targets = LiveTargets(seconds_of("--ttft", ttft) or math.inf, seconds_of("--itl", itl) or math.inf)
    found = survey(input_file, chat_only=bool(schema))
    job, interruption = Job(root, input_file, found, answer_schema, attempts), Interruption("Stopping.")
    allow_many_connections()
    gc.set_threshold(50_000)  # by default, a fifth of the CPU goes on searching requests under way for garbage
    with journal(output, found.digest, answer_schema.digest if answer_schema else None) as progress:
        before, began_s = progress.answered, time.monotonic()

        async def main() -> None:
            with progress_bar(
                f"Sending {found.rows - before:,} of {found.rows:,} rows", found.rows - before
            ) as advance:
                work = asyncio.ensure_future(interruption.unless_asked_to_stop(run_job(job, progress, pacer, say)))
                while not (await asyncio.wait([work], timeout=0.25))[0]:
                    advance(progress.answered + progress.failed - before)
                work.result()

        interruption.run(main, uvloop.run)
    rate, left = (
        (progress.answered - before) / (time.monotonic() - began_s),
        found.rows - progress.answered - progress.failed,
    )
    if as_json:
        print_json(
            {
                "rows": found.rows,
                "answered": progress.answered,
                "failed": progress.failed,
                "rows_per_s": rate,
                "concurrency": pacer.limit,
            }
        )
    else:
        results.print(
            f"{progress.answered:,} of {found.rows:,} rows are in {output} ({rate:.1f} a second)", soft_wrap=True
        )
    if left > 0:
        raise TrimtabError(f"{left:,} rows are left. Run the same command again to go on.")
    if progress.failed:
        raise TrimtabError(f"{progress.failed:,} rows failed; {errors_path(output)} says why. Run again to retry them.")
