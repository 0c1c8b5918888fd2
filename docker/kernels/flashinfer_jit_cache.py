"""Tells FlashInfer of the kernels that the image has built, as the package of this name from its makers would.

FlashInfer takes those that suit the GPU, and compiles its own for any other. It would load whatever lay in its
`data/aot` folder on every GPU, and fail on one that was left out.
"""

from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

__version__ = version("flashinfer-python")


def get_jit_cache_providers() -> list[SimpleNamespace]:
    return [
        SimpleNamespace(
            provider_id=folder.name,
            distribution=__name__,
            version=__version__,
            jit_cache_dir=folder,
            cuda_architectures=[folder.name],
            modules=[module.name for module in folder.iterdir()],
        )
        for folder in Path(__file__).parent.glob("sm*")
    ]
