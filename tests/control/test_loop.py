from dataclasses import replace

from tests.support.control_plane import ControlPlane, model

ONE_EACH = {"prefill": 1, "decode": 1}


def test_load_grows_the_pools_and_each_change_is_announced():
    plane = ControlPlane()
    plane.run(30, rate=20)
    assert min(plane.sizes().values()) >= 4
    assert any(event.startswith("prefill 1 → ") for event in plane.backend.events)
    assert plane.status.decisions[-1].text == plane.backend.events[-1]


def test_a_failed_scrape_holds_the_pools_and_is_announced_once():
    plane = ControlPlane({"m": model(prefill=6, decode=10)})
    plane.backend.distortions["m"] = lambda seen: replace(seen, traffic=None)
    plane.run(200)
    assert plane.sizes() == {"prefill": 6, "decode": 10}
    assert plane.backend.events == ["prefill is held at 6 (no metrics)", "decode is held at 10 (no metrics)"]


def test_a_follower_decides_along_but_changes_and_announces_nothing_until_it_leads():
    plane = ControlPlane()
    plane.backend.is_leader = False
    plane.run(20, rate=20)
    assert plane.pool("prefill").desired > 1 and plane.sizes() == ONE_EACH and not plane.backend.events
    plane.backend.is_leader = True
    plane.run(1, rate=20)
    assert plane.sizes()["prefill"] > 1


def test_a_backend_that_cannot_see_is_a_problem_until_it_can():
    plane = ControlPlane()
    plane.run(1)
    plane.backend.outage = "the API server is away"
    plane.run(20, rate=20)
    assert plane.status.problems == ["the API server is away"] and plane.sizes() == ONE_EACH
    plane.backend.outage = None
    plane.run(20, rate=20)
    assert not plane.status.problems and plane.sizes()["prefill"] > 1


def test_nothing_shrinks_while_the_backend_forbids_it_but_pools_may_grow():
    plane = ControlPlane({"m": model(prefill=6, decode=1)})
    plane.backend.may_shrink = False
    plane.call("Pin", pools={"prefill": 1, "decode": 3})
    assert plane.sizes() == {"prefill": 6, "decode": 3}
    plane.backend.may_shrink = True
    plane.run(1)
    assert plane.sizes() == {"prefill": 1, "decode": 3}


def test_a_backends_problem_is_shown_while_it_lasts_and_announced_once():
    plane = ControlPlane()
    plane.backend.problems = {"model m": "a pod is pending"}
    plane.run(5)
    assert plane.status.problems == plane.backend.events == ["a pod is pending"]
    plane.backend.problems = {}
    plane.run(1)
    assert not plane.status.problems


def test_new_bounds_apply_at_the_next_tick():
    plane = ControlPlane({"m": model(prefill=6)})
    plane.run(1)
    plane.change_spec({"m": model(pools={"prefill": {"max": 2}, "decode": {"min": 3}})})
    plane.run(1)
    assert plane.sizes() == {"prefill": 2, "decode": 3}


def test_the_pools_never_take_more_gpus_than_the_budget():
    plane = ControlPlane(gpuBudget=5)
    for _ in range(40):
        plane.run(1, rate=40)
        assert plane.status.gpus <= 5
    assert sum(plane.sizes().values()) == 5


def test_advisory_mode_says_what_it_would_do_and_does_nothing():
    plane = ControlPlane(advisory=True)
    plane.run(20, rate=20)
    assert plane.sizes() == ONE_EACH and plane.pool("prefill").advised > 1
    assert (plane.status.mode, plane.pool("prefill").reason) == ("advisory", "advisory")
