"""A plugin for vLLM that makes the CPU behave as some GPUs do, and that fails a tier's loads on demand."""

import functools
import os
from pathlib import Path

PAGE_TOKENS, SWITCH = 32, "TRIMTAB_TEST_FAIL_LOADS"


def install(folder):
    """The environment in which vLLM loads it. Loads fail while the file that it names exists."""
    (info := folder / "plugin/faults-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: faults\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nfaults = faults:register\n")
    (info.parent / "faults.py").write_text(Path(__file__).read_text())
    return {"PYTHONPATH": str(info.parent), SWITCH: str(folder / "fail-loads")}


def register():
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    def page_sizes(*_):
        break_loads()  # only now, since vLLM does not start if LMCache is imported before its kernels are
        return [PAGE_TOKENS]

    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(page_sizes)


@functools.cache
def break_loads():
    from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter as Adapter

    def load_from_elsewhere(adapter, request_id, op, event, cache_salt="", **options):
        is_failing = Path(os.environ[SWITCH]).exists()
        load(adapter, request_id, op, event, "no such salt" if is_failing else cache_salt, **options)

    load, Adapter.submit_retrieve_request = Adapter.submit_retrieve_request, load_from_elsewhere
