"""Entry point of every Dynamo process: `python -m trimtab_worker PROGRAM [OPTIONS] -- ARGUMENTS`."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from orchestrator.shared.addresses import http_url
from orchestrator.sources.resolve import fetch

from . import adapters, dynamo_hooks
from .cache_server import CacheEndpoint, cache_server
from .disk_slot import DiskSlot
from .gpu.checks import set_up_or_exit, uses_gpus
from .group import Group, interface_with
from .kv_identity import shared_kv_identity, stored_kv_identity
from .lifecycle import Drain, Heartbeat, Settings
from .pages import serve_pages
from .records import forwarded_records
from .shared_cache import tier

_PROBED_PAGES = ("health", "live", "metrics")


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="trimtab_worker", allow_abbrev=False)
    parser.add_argument("program", choices=["frontend", "mocker", "vllm"])
    parser.add_argument("--file", action="append", default=[], metavar="FLAG=TEXT", help="pass TEXT as a file")
    parser.add_argument("--fetch", metavar="SOURCE", help="download this model, and pass its folder instead")
    parser.add_argument("--fetch-draft", action="store_true", help="likewise the model of --speculative-config")
    parser.add_argument("--vision", type=json.loads, help="settings for a vision model, as JSON")
    parser.add_argument("--adapters", type=json.loads, help="LoRA adapters' sources by name, as JSON")
    parser.add_argument("--records", metavar="ADDRESS", help="send each request's record there")
    parser.add_argument("--identity", nargs=3, default=(), metavar="FILE", help="an authority, a certificate and a key")
    parser.add_argument("--metrics-port", type=int, help="offer a frontend's metrics there, without its API")
    parser.add_argument("--settings", type=Path, help="a file that overrides the timeouts and the retention")
    parser.add_argument("--delay", type=float, default=0, help="simulated start-up, in seconds")
    parser.add_argument("--drain-timeout", type=float, default=600)
    parser.add_argument("--step-timeout", type=float, default=300)
    parser.add_argument("--hands-over-kv", action="store_true", help="stay until other workers have fetched their KV")
    parser.add_argument("--role-file", type=Path, help="serve the role that it names, whenever that changes")
    parser.add_argument("--group", type=json.loads, help="be one member of a worker that spans nodes, as JSON")
    parser.add_argument("--cache-server", type=json.loads, help="arguments of `lmcache server`, as a JSON list")
    parser.add_argument("--cache-http-port", type=int)
    parser.add_argument("--cache-stats-port", type=int)
    parser.add_argument("--disk-folder", type=Path)
    parser.add_argument("--disk-keep-bytes", type=int)
    parser.add_argument("--disk-layout")
    parser.add_argument("--disk-retention", type=float)
    parser.add_argument("--shared-cache", type=json.loads, help="its scope, layout and folder, as JSON")
    return parser.parse_args(words)


def _as_file_argument(assignment: str) -> str:
    # Held in memory, so that no backend has to place a file and none is left behind.
    flag, _, text = assignment.partition("=")
    descriptor = os.memfd_create(flag)
    os.write(descriptor, text.encode())
    return f"--{flag}=/proc/self/fd/{descriptor}"


def _fetch_models(options: argparse.Namespace) -> None:
    places: dict[str, str] = {}
    if options.fetch:
        folder = fetch(options.fetch, with_weights=options.program == "vllm")
        places |= {f"--{flag}={options.fetch}": f"--{flag}={folder}" for flag in ("model", "model-path")}
    if options.fetch_draft:
        config = json.loads(text := dynamo_hooks.argument("speculative-config"))
        config["model"] = str(fetch(config["model"]))
        places[f"--speculative-config={text}"] = f"--speculative-config={json.dumps(config)}"
    sys.argv[1:] = [places.get(word, word) for word in sys.argv[1:]]


def _set_up_vision(settings: dict[str, Any]) -> None:
    from .vision.setup import vision_of

    if vision := vision_of(Path(dynamo_hooks.argument("model")), settings):
        from .vision.requests import install

        sys.argv[1:1] = vision.arguments  # first, so that the spec's own arguments win
        install(vision)


def _notice_lost_tools() -> None:
    from .chat_template import FLAG, marking_template  # Jinja is not in the mock engine's environment

    custom = dynamo_hooks.argument(FLAG)
    if template := marking_template(Path(dynamo_hooks.argument("model")), Path(custom) if custom else None):
        sys.argv.append(f"--{FLAG}={template}")


def _gpu_types() -> list[str]:
    """vLLM picks its attention backend by them, and with it the order of the values in a block."""
    if not uses_gpus(os.environ):
        return []
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    return sorted(set(listed.splitlines()))


def _start_cache(options: argparse.Namespace, settings: Settings, stack: ExitStack) -> None:
    slot = None
    if options.disk_folder:
        identity = stored_kv_identity(options.disk_layout, Path(dynamo_hooks.argument("model")))
        slot = DiskSlot(options.disk_folder, identity, options.disk_keep_bytes, lambda: settings.now().retention_s)
        stack.enter_context(slot)
    shared = None
    if given := options.shared_cache:
        identity = shared_kv_identity(given["layout"], Path(dynamo_hooks.argument("model")), _gpu_types())
        shared = tier.Config(given["scope"], identity, given["path"], options.settings and str(options.settings))
        shared.export()
    stack.enter_context(cache_server(options.cache_server, options.cache_http_port, slot.files if slot else None))
    endpoint = CacheEndpoint(options.cache_http_port, slot, shared.stores() if shared else [])
    endpoint.serve(os.environ["DYN_SYSTEM_HOST"], options.cache_stats_port)


def _join_the_group(options: argparse.Namespace) -> Group:
    """Returns only in a member that takes requests."""
    address, is_real = os.environ["DYN_SYSTEM_HOST"], options.program == "vllm"
    group = Group(**options.group if is_real else options.group | {"ranks": 1})  # one mocker plays all ranks
    group.assemble(address)
    if is_real:
        sys.argv += group.vllm_arguments()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_with(address))
    if not group.takes_requests:
        serve_pages(address, int(os.environ["DYN_SYSTEM_PORT"]), {f"GET /{page}": bytes for page in _PROBED_PAGES})
        group.serve_the_leader(dynamo_hooks.run_headless_vllm if is_real else None)
    return group


def _run_frontend(options: argparse.Namespace, settings: Settings) -> None:
    def metrics() -> bytes:
        url = http_url("127.0.0.1", dynamo_hooks.argument("http-port"))
        with build_opener(ProxyHandler({})).open(f"{url}/metrics", timeout=10) as page:
            return bytes(page.read())

    if options.metrics_port:
        serve_pages(dynamo_hooks.argument("http-host"), options.metrics_port, {"GET /metrics": metrics})
    with forwarded_records(options.records, options.identity) if options.records else nullcontext():
        dynamo_hooks.run_frontend(lambda: settings.now().drain_s)


def main() -> None:
    split = sys.argv.index("--")
    options = parse_options(sys.argv[1:split])
    sys.argv[1:] = [*sys.argv[split + 1 :], *map(_as_file_argument, options.file)]
    if options.program == "vllm" and uses_gpus(os.environ):
        set_up_or_exit(__package__)
    try:
        _fetch_models(options)
    except OSError as error:  # one line, which `status` shows
        sys.exit(f"error: {error}")
    time.sleep(options.delay)
    settings = Settings(options.drain_timeout, options.step_timeout, options.disk_retention, options.settings)
    if options.program == "frontend":
        _run_frontend(options, settings)
        return
    url = http_url(os.environ["DYN_SYSTEM_HOST"], os.environ["DYN_SYSTEM_PORT"])
    drain = Drain(url, lambda: settings.now().drain_s, options.hands_over_kv).wait
    if options.program == "vllm":
        _set_up_vision(options.vision)
        _notice_lost_tools()
    if options.adapters:
        sys.argv[1:1] = adapters.prepare(options.adapters)
    if options.group:
        drain = partial(_join_the_group(options).drain, drain)
    if options.adapters:
        adapters.load_when_ready(url)
    if options.program == "mocker":
        dynamo_hooks.run_mocker(drain, options.role_file)
        return
    with ExitStack() as stack:
        if options.cache_server:
            _start_cache(options, settings, stack)
        dynamo_hooks.run_vllm(drain, Heartbeat(lambda: settings.now().step_s), options.role_file)


if __name__ == "__main__":
    main()
