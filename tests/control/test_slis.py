from orchestrator.control.slis import skew
from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.observation import ModelObservation, PoolObservation, Step


def decode_skew(*kv_tokens):
    pool = PoolObservation(WorkerCounts(len(kv_tokens)), [Step(kv_tokens=held) for held in kv_tokens])
    return skew(ModelObservation({Role.DECODE: pool}, None), Role.DECODE)


def test_one_worker_that_takes_all_the_traffic_shows_as_skew():
    assert (decode_skew(900, 0, 0), decode_skew(300, 300, 300), decode_skew(0, 0, 0)) == (3, 1, None)
