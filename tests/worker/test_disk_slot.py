import os

from orchestrator.worker.disk_slot import DiskSlot
from tests.support.waiting import wait_for


def store(slot, *names):
    for age, name in enumerate(names):
        (slot.files / name).write_bytes(b"x" * 100)
        os.utime(slot.files / name, (age, age))


def stored(slot):
    return sorted(file.name for file in slot.files.iterdir())


def test_running_workers_get_a_folder_each_and_a_restarted_one_its_old_files(tmp_path):
    with DiskSlot(tmp_path, "a", 1000) as first, DiskSlot(tmp_path, "a", 1000) as second:
        store(first, "kv")
        assert first.files != second.files
    with DiskSlot(tmp_path, "a", 1000) as again:
        assert stored(again) == ["kv"]


def test_files_of_an_earlier_run_count_and_make_way_oldest_first(tmp_path):
    with DiskSlot(tmp_path, "a", 300) as slot:
        store(slot, "d", "c", "b", "a")
    with DiskSlot(tmp_path, "a", 300) as slot:
        assert stored(slot) == ["a", "b", "c"]
        store(slot, "new-1", "new-2")
        slot.make_room()
        assert stored(slot) == ["a", "new-1", "new-2"]


def test_kv_of_another_layout_is_dropped(tmp_path):
    with DiskSlot(tmp_path, "a", 1000) as slot:
        store(slot, "kv")
    with DiskSlot(tmp_path, "b", 1000) as slot:
        assert stored(slot) == []


def test_files_past_their_retention_go_also_from_the_slot_of_a_worker_that_has_left(tmp_path):
    with DiskSlot(tmp_path, "a", 1000) as first, DiskSlot(tmp_path, "a", 1000) as second:
        store(second, "old")
        (first.files / "new").touch()
    with DiskSlot(tmp_path, "a", 1000, retention_s=lambda: 3600) as slot:
        wait_for(lambda: not stored(second), 10)
        assert stored(slot) == ["new"] and slot.expire() == 1
