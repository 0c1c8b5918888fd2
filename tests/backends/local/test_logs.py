from orchestrator.backends.local.child import rotate


def test_a_log_that_a_process_keeps_open_is_capped_and_its_last_part_kept(tmp_path):
    log = tmp_path / "worker.log"
    with log.open("ab", buffering=0) as writer:
        for part in range(9):
            writer.write(b"%d" % part * 4_000_000)
            rotate(log)
        writer.write(b"end")
    assert log.read_bytes() == b"end"
    assert set((tmp_path / "worker.1.log").read_bytes()) == set(b"678") and len(list(tmp_path.iterdir())) == 2
