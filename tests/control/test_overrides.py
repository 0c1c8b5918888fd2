import pytest

from orchestrator.backends.base import OVERRIDES
from tests.support.control_plane import ControlPlane, Refused, model


def test_a_pinned_pool_ignores_load_and_the_other_follows_it():
    plane = ControlPlane()
    plane.call("Pin", pools={"prefill": 5})
    plane.run(30, rate=20)
    assert (plane.sizes()["prefill"], plane.pool("prefill").reason) == (5, "pinned")
    assert plane.sizes()["decode"] >= 4


def test_a_pin_and_a_pause_outlive_the_controller():
    plane = ControlPlane()
    plane.call("Pin", pools={"decode": 3})
    plane.call("Pause")
    plane.restart()
    plane.run(20, rate=20)
    assert plane.sizes() == {"prefill": 1, "decode": 3} and plane.status.mode == "paused"


def test_a_pin_ends_when_its_time_is_up():
    plane = ControlPlane()
    plane.call("Pin", pools={"prefill": 1}, for_s=30)
    plane.run(29, rate=20)
    assert plane.sizes()["prefill"] == 1
    plane.run(2, rate=20)
    assert plane.sizes()["prefill"] > 1 and not plane.pool("prefill").HasField("pin")


def test_unpinning_one_pool_leaves_the_others_pin():
    plane = ControlPlane()
    plane.call("Pin", pools={"prefill": 2, "decode": 3})
    plane.call("Unpin", roles=["prefill"])
    assert [plane.pool(role).HasField("pin") for role in ("prefill", "decode")] == [False, True]


def test_a_pinned_ratio_holds_as_the_pools_grow():
    plane = ControlPlane()
    plane.call("Pin", pools={"prefill": 2, "decode": 4}, is_ratio=True)
    assert plane.sizes() == {"prefill": 1, "decode": 2}
    plane.run(30, rate=15)
    assert plane.sizes()["decode"] == 2 * plane.sizes()["prefill"] >= 6


def test_paused_it_advises_and_resumed_it_acts():
    plane = ControlPlane()
    plane.call("Pause")
    plane.run(20, rate=20)
    assert plane.sizes()["prefill"] == 1 and plane.pool("prefill").detail.startswith("it would go to")
    plane.call("Resume")
    assert plane.sizes()["prefill"] > 1


def test_a_pin_that_a_new_spec_has_no_room_for_is_dropped():
    plane = ControlPlane()
    plane.call("Pin", pools={"decode": 8})
    plane.change_spec({"m": model(pools={"decode": {"max": 4}})})
    plane.run(1)
    assert plane.sizes()["decode"] == 4 and not plane.pool("decode").HasField("pin")


@pytest.mark.parametrize(
    ("pin", "reason"),
    [
        ({"pools": {"decode": 13}}, "bounds, which are decode 1 to 12"),
        ({"pools": {"decode": 0}}, "bounds"),
        ({"pools": {"prefill": 4, "decode": 5}}, "needs 9 GPUs, and the budget is 8"),
        ({"pools": {"prefill": 1, "decode": 13}, "is_ratio": True}, "bounds"),
        ({"pools": {"aggregated": 1}}, "has no aggregated pool"),
        ({"pools": {"decode": 1}, "model": "other"}, "name one of m"),
        ({"pools": {"decode": 1}, "for_s": -1}, "longer than 0 s"),
    ],
)
def test_a_pin_that_cannot_be_is_refused_with_the_reason_and_stores_nothing(pin, reason):
    plane = ControlPlane(gpuBudget=8)
    with pytest.raises(Refused, match=reason):
        plane.call("Pin", **pin)
    assert plane.backend.documents.get(OVERRIDES) is None


@pytest.mark.parametrize("stored", ["{oops", '{"format": 2}', '{"pins": [{"model": "m", "pools": {}}]}'])
def test_state_that_cannot_be_read_is_kept_and_named_and_the_pools_hold(stored):
    plane = ControlPlane({"m": model(prefill=3)})
    plane.backend.documents[OVERRIDES] = stored
    plane.run(5, rate=40)
    assert "cannot be read" in plane.status.problems[0]
    assert plane.backend.documents[OVERRIDES] == stored and plane.sizes() == {"prefill": 3, "decode": 1}
