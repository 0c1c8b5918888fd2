"""Builds the gpu worker's image, and proves in it what can be proved without a GPU, as a user who is not root.

As root: uv run python -m scripts.check_gpu_image FOLDER [--architectures "8.9 9.0 10.0"] [--overlay]
FOLDER takes about 25 GB, and keeps the layers for the next run.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from orchestrator.shared.worker_api import COMPILE_CACHE
from orchestrator.worker.gpu.checks import SKIP_CHECKS
from scripts.images import CHECKOUT, NOT_ROOT, Images

IN_IMAGE = CHECKOUT / "scripts/in_image"
_LEFT_OUT = "7.5"
_IMPORTS = "import torch, lmcache.cuda_ops, lmcache.cli.commands.server, cv2, dynamo.vllm.main"
_NEWER_LMCACHE = "lmcache==0.5.7.post1"


def check_worker(images: Images, image: str, capabilities: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch)
        cache.chmod(0o777)

        def run(*arguments: str | Path, capability: str = capabilities[0]) -> None:
            """Each in a new container, as each start of a pod is."""
            print("Running", *arguments, flush=True)
            settings = {COMPILE_CACHE: scratch, SKIP_CHECKS: "driver", "FLASHINFER_CUDA_ARCH_LIST": capability}
            with images.container(image) as container:
                runner = images.runner(container, IN_IMAGE, cache, user=NOT_ROOT, environment=settings)
                subprocess.run([*runner, "python", "-P", *arguments], check=True)

        def compiled() -> dict[Path, float]:
            files = (Path(folder, name) for folder, _, names in os.walk(cache) for name in names)
            return {file: file.stat().st_mtime for file in files if file.suffix in (".o", ".cubin")}

        run("-m", "trimtab_worker.gpu")
        run("-c", _IMPORTS)
        run(IN_IMAGE / "symbols.py")
        for capability in capabilities:
            run(IN_IMAGE / "kernels.py", "built", capability=capability)
        run(IN_IMAGE / "kernels.py", "missing", capability=_LEFT_OUT)
        assert not compiled(), "something was compiled that the image should hold"
        run(IN_IMAGE / "kernels.py", "compile")
        first = compiled()
        assert {file.suffix for file in first} == {".o", ".cubin"}, "the compile cache lacks what was compiled"
        run(IN_IMAGE / "kernels.py", "compile")
        assert compiled() == first, "a second start compiled anew"
        print("A second start reuses the compile cache")


def check_overlay(images: Images, image: str) -> None:
    """Our own image stands in for NVIDIA's: with pip and another LMCache, and without the worker package."""
    stand_in = "localhost/stand-in"
    changes = (
        f"pip --python /opt/engine/bin/python install --quiet --no-cache-dir pip {_NEWER_LMCACHE}"
        " && rm -r /opt/engine/lib/*/site-packages/trimtab_worker"
    )
    with images.container(image) as container:
        subprocess.run([*images.runner(container), "sh", "-c", changes], check=True)
        images.commit(container, stand_in)
    images.build("overlay", BASE=stand_in)  # which ends with the worker's checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architectures", type=str.split, default="8.9 9.0 10.0", help="compute capabilities")
    parser.add_argument("--overlay", action="store_true", help="also build the overlay, on a stand-in for its base")
    options = parser.parse_args()
    if not options.architectures or _LEFT_OUT in options.architectures:
        parser.error(f"--architectures: name at least one, and not {_LEFT_OUT}, which stands for those left out")
    images = Images(options.folder.absolute())
    image = images.build("worker", ARCHITECTURES=" ".join(options.architectures))
    check_worker(images, image, options.architectures)
    if options.overlay:
        check_overlay(images, image)
    print("All checks passed")


if __name__ == "__main__":
    main()
