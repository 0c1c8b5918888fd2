"""Whether `status` names a decode worker that gets no KV, from made-up metrics. tests/e2e breaks the real thing."""

import aiohttp
import pytest
from aiohttp import web

from orchestrator.pools import Role, Serving, Worker
from orchestrator.signals.worker_metrics import FAILED_READS, READS, HandoffWatch
from tests.support.fake_server import serving
from tests.support.specs import load_offline


@pytest.mark.parametrize(
    ("local_prefill", "history", "problems"),
    [
        ("never", [(0, 0, 0), (0, 2, 2), (0, 3, 3), (0, 3, 3), (1, 3, 4)], [False, False, True, True, False]),
        ("never", [(50, 0, 50), (50, 0, 60), (0, 0, 0)], [False, True, False]),
        ("short", [(5, 0, 5), (5, 0, 60), (5, 1, 61)], [False, False, True]),
    ],
)
async def test_a_decode_worker_that_answers_without_reading_kv_is_a_problem(tmp_path, local_prefill, history, problems):
    model = load_offline(tmp_path, router={"localPrefill": local_prefill}).spec.models["m"]
    pages, watch = iter(history), HandoffWatch()

    async def metrics(_):
        names = (READS, FAILED_READS, "vllm:request_success_total")
        return web.Response(text="".join(f"{name} {count}\n" for name, count in zip(names, next(pages), strict=True)))

    with serving(metrics) as url:
        fleet = Serving([], [], {}, {Role.DECODE: [Worker("decode-0", url)]}, [], [])
        async with aiohttp.ClientSession() as session:
            assert ["decode-0" in (await watch.problem(session, model, fleet) or "") for _ in history] == problems
