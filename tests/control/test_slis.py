import pytest

from orchestrator.control.slis import skew
from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.observation import ModelObservation, PoolObservation, Step
from orchestrator.usage.reports import Meter
from tests.support.control_plane import ControlPlane


def decode_skew(*kv_tokens):
    pool = PoolObservation(WorkerCounts(len(kv_tokens)), [Step(kv_tokens=held) for held in kv_tokens])
    return skew(ModelObservation({Role.DECODE: pool}, None), Role.DECODE)


def test_one_worker_that_takes_all_the_traffic_shows_as_skew():
    assert (decode_skew(900, 0, 0), decode_skew(300, 300, 300), decode_skew(0, 0, 0)) == (3, 1, None)


def test_status_shows_the_clients_own_time_with_its_wait_at_the_gateway():
    plane = ControlPlane()
    plane.run(2)
    first_ms = plane.backend.time() * 1000 + 7045
    meter = Meter(is_stream=True, first_ms=first_ms, last_ms=first_ms + 40, output_tokens=3, has_finished=True)
    plane.end_request(status=200, sent_ms=7000, total_ms=7100, meter=meter)
    plane.run(1)
    shown = plane.status.models["m"]
    assert shown.ttft_s == pytest.approx(7.045, abs=0.001)
    assert shown.HasField("attainment_estimate") and shown.attainment_estimate == 0
