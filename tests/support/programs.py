"""Programs from conda-forge, installed once."""

import asyncio

import rattler
from filelock import FileLock
from platformdirs import user_cache_path


def conda_programs(*packages):
    """The folder that holds them."""
    prefix = user_cache_path("trimtab-tests", ensure_exists=True) / "-".join(packages)

    async def install():
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    with FileLock(f"{prefix}.lock"):
        if not (prefix / "complete").exists():
            asyncio.run(install())
            (prefix / "complete").touch()
    return prefix / "bin"
