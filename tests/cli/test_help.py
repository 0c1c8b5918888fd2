import importlib.metadata
from pathlib import Path

from tests.support.deployment import trimtab


def test_help_loads_no_slow_library():
    run = trimtab("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "verify" in run.stdout and "typer" in loaded
    assert not loaded & {"aiohttp", "dynamo", "grpc", "huggingface_hub", "matplotlib", "numpy", "pydantic"}


def test_the_version_is_the_projects_and_the_charts():
    version = importlib.metadata.version("trimtab")
    assert trimtab("--version").stdout == f"trimtab {version}\n"
    assert f"\nversion: {version}\n" in Path("helm/trimtab/Chart.yaml").read_text()
    assert f"trimtab-controller:{version}\n" in Path("helm/trimtab/values.yaml").read_text()
