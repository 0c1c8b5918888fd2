import uuid
from contextlib import ExitStack

import pytest

from orchestrator.backends.local.child import cause_of_exit
from orchestrator.backends.local.host import Host, Needs, claim_free_port, claim_idle_gpus, claim_port, find_gpus
from orchestrator.errors import TrimtabError


def test_no_two_workers_share_a_gpu_even_across_deployments():
    gpus = [uuid.uuid4().hex for _ in range(4)]
    ours, theirs = Host(gpus, 100), Host(gpus, 100)
    with ExitStack() as staying:
        with ExitStack() as leaving:
            assert ours.claim(Needs(1, 2), leaving) == gpus[:2]
            assert theirs.claim(Needs(1, 1), staying) == gpus[2:3]
            assert theirs.claim(Needs(1, 2), staying) is None
        assert theirs.claim(Needs(1, 3), staying) == [*gpus[:2], gpus[3]]


def test_no_more_workers_start_than_the_memory_holds_until_other_programs_give_some_back(monkeypatch):
    monkeypatch.setattr("orchestrator.backends.local.host._held_by_children", lambda: 0)
    monkeypatch.setattr("orchestrator.backends.local.host.available_memory", lambda: 100)
    host = Host([], 100)
    with ExitStack() as claims:
        assert [host.claim(Needs(40, 0), claims) for _ in range(3)] == [[], [], None]
    assert host.unclaimed_memory == 100
    monkeypatch.setattr("orchestrator.backends.local.host.available_memory", lambda: 120)
    with ExitStack() as claims:
        assert [host.claim(Needs(40, 0), claims) for _ in range(4)] == [[], [], [], None]


def test_a_port_is_taken_from_when_it_is_claimed_not_from_when_it_listens():
    with ExitStack() as claims, pytest.raises(TrimtabError, match="another trimtab"):
        claim_port("127.0.0.1", claim_free_port(claims), claims)


def test_only_visible_gpus_are_used(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-a\\nGPU-b\\nGPU-c\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0, GPU-c")
    assert find_gpus() == ["GPU-a", "GPU-c"]


def test_the_cause_of_an_exit_is_the_engines_error_not_its_echo(tmp_path):
    (tmp_path / "log").write_text(
        "(EngineCore) ERROR core.py:1] ValueError: too little memory for the KV cache\n"
        "RuntimeError: Engine core initialization failed. See root cause above.\n"
        "WARNING leaked object KeyError: 'x'\n"
    )
    assert cause_of_exit(tmp_path / "log", 0) == "ValueError: too little memory for the KV cache"


def test_training_takes_only_the_gpus_that_are_free(tmp_path, monkeypatch):
    serving, foreign, free = (f"GPU-{uuid.uuid4()}" for _ in range(3))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{serving}, 0\\n{foreign}, 70000\\n{free}, 4\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as claims:
        assert Host(find_gpus(), 100).claim(Needs(1, 1), claims) == [serving]  # a worker that has yet to load
        assert claim_idle_gpus(claims) == [free]
        with pytest.raises(TrimtabError, match="Every GPU is in use"):
            claim_idle_gpus(claims)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert claim_idle_gpus(claims) == []
