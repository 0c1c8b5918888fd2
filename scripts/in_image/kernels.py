"""Loads kernels as a worker on the GPU of FLASHINFER_CUDA_ARCH_LIST would: kernels.py built|missing|compile"""

import os
import re
import subprocess
import sys
from pathlib import Path

from trimtab_worker.gpu.checks import set_up
from trimtab_worker.gpu.toolkit import package_folder

CAPABILITY = os.environ["FLASHINFER_CUDA_ARCH_LIST"]
NUMBER = int(CAPABILITY.replace(".", ""))
set_up()


def built() -> None:
    """With compiling forbidden, the modules that vLLM asks for load, and hold machine code for this GPU."""
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    from flashinfer.comm.trtllm_mnnvl_ar import get_trtllm_mnnvl_comm_module
    from flashinfer.sampling import get_sampling_module

    loaders = [get_sampling_module, *([get_trtllm_mnnvl_comm_module] if NUMBER // 10 in (9, 10) else [])]
    for load in loaders:
        load()
    loaded = set(re.findall(r"\S+/flashinfer_jit_cache/\S+", Path("/proc/self/maps").read_text()))
    assert len(loaded) == len(loaders), loaded
    for library in sorted(loaded):
        listing = [package_folder("triton") / "backends/nvidia/bin/cuobjdump", "--list-elf", library]
        assert set(re.findall(r"sm_(\d+)", subprocess.check_output(listing, text=True))) == {str(NUMBER)}
        print(f"{CAPABILITY} loads {library}")


def missing() -> None:
    """A GPU that the image has no kernels for is not given another's."""
    from flashinfer.jit.sampling import gen_sampling_module

    assert not gen_sampling_module().is_aot
    print(f"{CAPABILITY} would compile its own sampler")


def compile_() -> None:
    """What depends on the model is compiled at start, by FlashInfer and by Triton. A small kernel stands for each."""
    import triton
    import triton.language as tl
    from flashinfer.jit.quantization import gen_quantization_module
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def fill(pointer):
        tl.store(pointer + tl.arange(0, 32), 1.0)

    gen_quantization_module().build_and_load()
    kernel = triton.compile(triton.compiler.ASTSource(fill, {"pointer": "*fp32"}), GPUTarget("cuda", NUMBER, 32))
    assert kernel.asm["cubin"]


{"built": built, "missing": missing, "compile": compile_}[sys.argv[1]]()
