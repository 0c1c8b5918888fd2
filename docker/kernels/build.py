"""Builds ahead the kernels that vLLM compiles at start whatever the model: build.py [CAPABILITY ...]

It runs in the engine's environment, with the worker's `toolkit.py` beside it, and needs no GPU.
"""

import multiprocessing
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

from toolkit import use_toolkit

PACKAGE = Path(site.getsitepackages()[0], "flashinfer_jit_cache")


def build(capability: str) -> None:
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = capability
    from flashinfer.compilation_context import CompilationContext
    from flashinfer.jit.comm import gen_trtllm_mnnvl_comm_module
    from flashinfer.jit.core import build_jit_specs
    from flashinfer.jit.sampling import gen_sampling_module

    ((major, minor),) = CompilationContext().TARGET_CUDA_ARCHS
    # The second is the all-reduce of a worker with several GPUs, which vLLM uses on Hopper and Blackwell.
    modules = [gen_sampling_module(), *([gen_trtllm_mnnvl_comm_module()] if major in (9, 10) else [])]
    build_jit_specs(modules)
    for module in modules:
        folder = PACKAGE / f"sm{major}{minor}" / module.name
        folder.mkdir(parents=True)
        print("Built", shutil.copy(module.jit_library_path, folder), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        use_toolkit(Path(scratch, "cuda"))
        os.environ["FLASHINFER_WORKSPACE_BASE"] = scratch
        PACKAGE.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("flashinfer_jit_cache.py"), PACKAGE / "__init__.py")
        # FlashInfer reads its target once, on import, so each takes a new process.
        with multiprocessing.Pool(1, maxtasksperchild=1) as processes:
            processes.map(build, sys.argv[1:], chunksize=1)
