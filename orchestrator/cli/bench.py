"""`trimtab bench`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from orchestrator.cli.options import (
    Authority,
    HashBlockSize,
    Json,
    Out,
    RateScale,
    TimeUnitChoice,
    TraceFile,
    Url,
    seconds_of,
)
from orchestrator.errors import InputError, TrimtabError

_MAX_VALUES = 20_000_000


def bench(
    url: Url,
    model: Annotated[str, Option(help="The model to ask for.")],
    trace: TraceFile = None,
    workload: Annotated[
        str | None, Option(help="steady, ramp, sine, burst, chat, journeys, images or embeddings.")
    ] = None,
    arrivals: Annotated[str | None, Option(help="steady, ramp, sine or burst, for any workload.")] = None,
    rate: Annotated[float, Option(help="Mean requests a second.")] = 2,
    duration: Annotated[str, Option(metavar="TIME", help="How long requests are sent.")] = "60s",
    input_tokens: Annotated[int, Option(min=1, max=10**7, help="Mean prompt length.")] = 1000,
    output_tokens: Annotated[int, Option(min=1, max=10**6, help="Mean answer length.")] = 100,
    images: Annotated[int, Option(min=1, max=10_000, help="Images or embeddings per request.")] = 4,
    embedding_shape: Annotated[str, Option(metavar="AxB", help="The projector's input shape.")] = "768",
    projector: Annotated[str, Option(help="Its name, if the model has several.")] = "default",
    seed: Annotated[int, Option(help="For the workload's times and lengths.")] = 0,
    rate_scale: RateScale = 1.0,
    time_unit: TimeUnitChoice = None,
    hash_block_size: HashBlockSize = None,
    ttft: Annotated[str | None, Option(metavar="TIME", help="Target. The controller's, or else 2s.")] = None,
    itl: Annotated[str | None, Option(metavar="TIME", help="Target. The controller's, or else 50ms.")] = None,
    min_attainment: Annotated[float | None, Option(min=0, max=1, help="Exit with 1 below this share.")] = None,
    find_max_rate: Annotated[bool, Option("--find-max-rate", help="Search for the highest rate that holds.")] = False,
    timeout: Annotated[str, Option(metavar="TIME", help="A request fails after this much silence.")] = "2m",
    ignore_eos: Annotated[bool, Option(help="Force answers to their length. Some servers refuse that.")] = True,
    controller: Annotated[str | None, Option(metavar="HOST:PORT", help="Also record its pool sizes.")] = None,
    ca: Authority = None,
    out: Out = Path("trimtab-bench"),
    as_json: Json = False,
) -> None:
    """Load-test an OpenAI-compatible endpoint. The key comes from OPENAI_API_KEY."""
    from dataclasses import replace
    from functools import partial

    from orchestrator.cli.bench_session import BenchSession, PoolWatch
    from orchestrator.cli.runs import publish, read_aloud
    from orchestrator.control.api.client import ControlClient
    from orchestrator.report.result import client_figures, client_warnings, make_folder, write_requests_csv
    from orchestrator.scaling.goal import LatencyTargets
    from orchestrator.traffic.driver import drive
    from orchestrator.traffic.endpoint import allow_many_connections, api_root
    from orchestrator.traffic.rates import at_rate
    from orchestrator.traffic.request import Request
    from orchestrator.traffic.workloads import WORKLOADS, Shape, requests_of

    if (trace is None) == (workload is None):
        raise InputError("Give either --trace or --workload")
    url, name = api_root(url), (workload or "steady").lower()
    shape = Shape(rate, seconds_of("--duration", duration) or 0, input_tokens, output_tokens, arrivals, seed)
    shape = replace(shape, images=images, embedding_shape=_dimensions(embedding_shape, images), projector=projector)
    recorded = read_aloud(trace, rate_scale, time_unit, hash_block_size, model) if trace else None
    rate = recorded.rate if recorded else rate

    def requests_at(other: float) -> list[Request]:
        return at_rate(recorded.requests, other / rate) if recorded else requests_of(name, replace(shape, rate=other))

    requests = requests_at(rate)
    client = ControlClient(controller, ca) if controller else None
    served = client.call("GetStatus")["models"].get(model) if client else {}
    if served is None:
        raise InputError(f"--model: the controller has no model {model}")
    targets = LatencyTargets(
        seconds_of("--ttft", ttft) or served.get("ttft_target_s", 2),
        seconds_of("--itl", itl) or served.get("itl_target_s", 0.05),
        min_attainment or served.get("attainment_target", 0.95),
    )
    make_folder(out)
    allow_many_connections()
    silence_s = seconds_of("--timeout", timeout) or 120
    send = partial(
        drive, url, model, messages=WORKLOADS[name].messages(shape), silence_s=silence_s, forces_length=ignore_eos
    )
    session = BenchSession(
        send, targets, served.get("engine", "unknown"), lambda: PoolWatch(client, model) if client else None
    )
    max_rate, run = session.find_max_rate(requests_at, rate) if find_max_rate else (None, session.run(requests))
    extra = client_figures(run) | ({"max_rate": max_rate, "search": session.steps} if find_max_rate else {})
    run = replace(run, notes=[*run.notes, *(recorded.notes() if recorded else ()), *client_warnings(run)])
    write_requests_csv(run, out)
    result = publish(run, f"{model} under {trace.name if trace else name}", out, as_json=as_json, **extra)
    if session.was_interrupted:
        raise typer.Exit(1)
    if result["failed"] == result["requests"] or (find_max_rate and not max_rate):
        raise TrimtabError("No rate holds" if result["failed"] < result["requests"] else "Every request failed")
    if min_attainment and result["attainment"] < min_attainment:
        raise TrimtabError(f"Attainment is {result['attainment']:.2%}, below --min-attainment")


def _dimensions(text: str, images: int) -> tuple[int, ...]:
    sizes = tuple(map(int, re.findall(r"\d{1,9}", text)))
    if not sizes or not 0 < images * math.prod(sizes) <= _MAX_VALUES:
        raise InputError(
            f"--embedding-shape: write it like 768 or 64x12288, for at most {_MAX_VALUES:,} values a request"
        )
    return sizes
