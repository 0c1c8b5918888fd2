"""`verify` on mock pools: Dynamo's real router, healthy and broken."""

import signal

import pytest

from tests.support.deployment import running
from tests.support.load import errors, load
from tests.support.sabotage import SabotagedEngine
from tests.support.specs import linear_profile, write_spec

pytestmark = pytest.mark.slow

MOCK = {"kind": "mock"}


def named(verdicts, verdict):
    return [name for name in verdicts if verdicts[name] == verdict]


def test_it_passes_says_what_mock_cannot_show_and_harms_no_live_request(tmp_path):
    spec = write_spec(
        tmp_path, engine=MOCK, pools={"prefill": {"min": 2}}, simulated={"profile": linear_profile(tmp_path)}
    )
    with running(spec) as up:
        idle = up.verify()
        with load(up.url, 2) as outcomes:
            busy = up.verify()
    assert named(idle, "pass") == ["answers", "prefill to decode", "KV routing", "targets when idle", "gateway"]
    assert named(idle, "not checked") == [
        *("same answer", "concurrent answers", "leases"),
        *("RAM tier", "disk tier", "shared tier", "transfer speed", "block size"),
    ]
    assert not named(busy, "fail") and not errors(outcomes)


def test_it_fails_a_blind_router_slow_workers_and_then_a_missing_pool(tmp_path, mock_python):
    engine = SabotagedEngine(mock_python, tmp_path)
    engine.edit("mocker", '"block_size"', '"enable_prefix_caching": false, "block_size"')
    spec = write_spec(tmp_path, engine=MOCK, simulated={"profile": linear_profile(tmp_path, step_ms=80)})
    with running(spec, f"--engine-python={engine.path}") as up:
        assert named(up.verify(), "fail") == ["KV routing", "targets when idle"]
        engine.edit("mocker", "^--delay=.*", "--delay=600")
        up.signal("decode-0", signal.SIGKILL)
        assert named(up.verify(), "fail") == ["answers", "gateway"]
