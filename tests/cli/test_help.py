from tests.support.deployment import trimtab


def test_help_loads_no_slow_library():
    run = trimtab("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "verify" in run.stdout and "typer" in loaded
    assert not loaded & {"aiohttp", "dynamo", "grpc", "huggingface_hub", "matplotlib", "numpy", "pydantic"}
