"""MLflow's client with its real server, and W&B's client with a stand-in."""

import json
from pathlib import Path

import httpx
import pytest

from orchestrator.distill.publishing import Destination
from orchestrator.errors import InputError
from orchestrator.shared.source_names import SourceError
from orchestrator.sources import registry
from orchestrator.sources.mock_tokenizer import write_tokenizer
from orchestrator.sources.resolve import fetch
from tests.support.deployment import running, trimtab
from tests.support.registries import RESULT, mlflow_program, running_mlflow, running_wandb
from tests.support.specs import shouting_tokenizer, write_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with running_mlflow(mlflow_program(), tmp_path_factory.mktemp("mlflow")) as settings:
        yield settings


def use(settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def adapter(folder, weights):
    for name, text in {"adapter_config.json": "{}", "adapter_model.safetensors": weights, "result.json": "{}"}.items():
        (folder / name).write_text(text)
    return folder


def files_of(source):
    return {path.name: path.read_text() for path in fetch(source).glob("*.*")}


def assert_an_alias_moves_and_a_version_does_not(alias, versions, folder):
    destination = Destination.of(None, alias)
    assert [destination.send(adapter(folder, weights), RESULT) for weights in ("old", "new")] == versions
    assert registry.pin(alias, {}) == versions[1]
    assert files_of(versions[0]) == {"adapter_config.json": "{}", "adapter_model.safetensors": "old"}
    assert files_of(alias)["adapter_model.safetensors"] == "new"
    with pytest.raises(SourceError, match="other"):
        registry.pin(alias.replace("live", "other"), {})


def test_mlflow_takes_a_run_and_gives_its_versions(mlflow, tmp_path, monkeypatch):
    use(mlflow, monkeypatch)
    assert_an_alias_moves_and_a_version_does_not("models:/lora@live", ["models:/lora/1", "models:/lora/2"], tmp_path)
    api = f"{mlflow['MLFLOW_TRACKING_URI']}/api/2.0/mlflow"
    run = httpx.get(f"{api}/model-versions/get?name=lora&version=1").json()["model_version"]["run_id"]
    metrics = httpx.get(f"{api}/runs/get?run_id={run}").json()["run"]["data"]["metrics"]
    assert {it["key"]: it["value"] for it in metrics} == {"loss": 0.25, "student/agreement": 0.75}


def test_wandb_takes_a_run_and_gives_its_versions(tmp_path, monkeypatch):
    with running_wandb() as (server, settings):
        use(settings, monkeypatch)
        name = "wandb://team/project/lora"
        assert_an_alias_moves_and_a_version_does_not(f"{name}:live", [f"{name}:v0", f"{name}:v1"], tmp_path)
        assert "0.25" in server.streamed["wandb-history.jsonl"] and "0.75" in server.streamed["wandb-summary.json"]
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
        with pytest.raises(InputError, match="--log: "):
            Destination.of("wandb://team/project", None)


def test_up_stays_with_the_version_that_it_shows(mlflow, tmp_path, monkeypatch):
    use(mlflow, monkeypatch)
    destination = Destination.of(None, "models:/words@live")
    destination.send(Path(shouting_tokenizer(tmp_path / "old")), RESULT)
    keys = {"engine": {"kind": "mock"}, "simulated": {"tokenizer": "models:/words@live"}}
    with running(write_spec(tmp_path, pools={"aggregated": {}}, **keys)) as up:
        destination.send(write_tokenizer(tmp_path / "new"), RESULT)
        write_spec(tmp_path, pools={"aggregated": {"max": 3}}, **keys)
        up.wait_for(lambda: "The spec is reloaded" in up.output())
        up.kill_and_await_restart("aggregated-0")
        assert up.wait_until_answered("hello", 5).text.isupper()
        status = json.loads(trimtab("status", "--json", "--controller", up.controller).stdout)
        assert status["models"]["m"]["versions"] == {"models:/words@live": "models:/words/1"}
        assert "models:/words@live is models:/words/1" in trimtab("status", "--controller", up.controller).stdout


def test_without_a_server_named_mlflow_makes_no_store_of_its_own(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run = trimtab("up", write_spec(tmp_path, engine={"kind": "mock"}, simulated={"tokenizer": "models:/a@b"}))
    assert run.returncode == 2 and "set MLFLOW_TRACKING_URI" in run.stderr
