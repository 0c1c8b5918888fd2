"""The one deployment of the quick tests: real Envoy and Dynamo's real frontend and router, before mock workers."""

import json
import signal

from tests.support.client import ask
from tests.support.deployment import running, trimtab
from tests.support.specs import write_spec


def test_it_serves_through_both_pools_follows_a_pin_and_drains(tmp_path):
    with running(write_spec(tmp_path, engine={"kind": "mock"})) as up:
        answer = ask(up.url, "Hello", 5)
        assert answer.usage["completion_tokens"] == 5
        record = up.record_of(answer)
        assert (record["model"], record["prefill_worker"], record["decode_worker"]) == ("m", "prefill-0", "decode-0")
        status = json.loads(trimtab("pin", "decode=2", "--json", "--controller", up.controller).stdout)
        assert status["models"]["m"]["pools"]["decode"]["desired"] == 2
        up.wait_for(lambda: len(up.workers("decode")) == 2)
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(60) == 0
