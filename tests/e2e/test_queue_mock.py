from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.shared.prometheus import RUNNING_REQUESTS
from tests.support.client import ask, metric
from tests.support.deployment import running
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow


def test_the_router_sends_a_worker_a_batch_of_short_prompts_holds_the_next_and_refuses_the_rest(tmp_path):
    keys = {"engine": {"kind": "mock"}, "pools": {"prefill": {"max": 1}}, "router": {"maxWaiting": 4}}
    frozen = {"profile": linear_profile(tmp_path, step_ms=600_000)}  # no step ends, so nothing depends on timing
    with ThreadPoolExecutor(12) as threads, running(write_spec(tmp_path, simulated=frozen, **keys)) as up:
        # With the chat template, each has 199 tokens: the seventh takes the worker past 1,280.
        answers = [threads.submit(ask, up.url, "the " * 190) for _ in range(12)]
        up.wait_for(lambda: metric(up.port_url("prefill-0"), RUNNING_REQUESTS) >= 7)
        (refused,) = up.wait_for(lambda: [answer for answer in answers if answer.done()])
        assert "503" in str(refused.exception())
        assert metric(up.port_url("prefill-0"), RUNNING_REQUESTS) == 7
