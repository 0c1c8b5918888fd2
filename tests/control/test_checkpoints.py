from tests.support.control_plane import ControlPlane


def busy_plane():
    plane = ControlPlane()
    plane.run(200, rate=20)
    return plane


def test_a_new_controller_knows_the_start_up_the_load_and_the_history():
    plane = busy_plane()
    before, sizes, changes = plane.pool("decode"), plane.sizes(), list(plane.controller.recorder.history.changes)
    plane.restart()
    plane.run(1, rate=20)
    after = plane.pool("decode")
    assert after.startup_s == before.startup_s < 20 and after.load_ahead > 3 and plane.sizes() == sizes
    assert len(changes) > 2
    assert {change.reason for change in changes} <= {
        change.reason for change in plane.controller.recorder.history.changes
    }


def test_a_damaged_checkpoint_is_reported_and_learned_anew():
    plane = busy_plane()
    sizes = plane.sizes()
    plane.backend.documents["autoscaler of m"] = '{"pools": 7'
    plane.restart()
    plane.run(5, rate=20)
    assert any("is learned anew" in event for event in plane.backend.events)
    assert all(plane.sizes()[role] >= size for role, size in sizes.items())
