"""Every use of the registries' own clients: python registry_clients.py REGISTRY ACTION, with JSON in and out."""

import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

Run = dict[str, Any]  # its `settings`, its `losses` by step, and its final `metrics`


class Wandb:
    def __init__(self) -> None:
        import wandb

        self._wandb = wandb

    def check(self, uri: str) -> None:
        self._wandb.Api(timeout=15)

    def pin(self, uri: str) -> str:
        return f"{uri.rpartition(':')[0]}:{self._artifact(uri).version}"

    def fetch(self, uri: str, folder: str) -> None:
        self._artifact(uri).download(folder, skip_cache=True)

    def log(self, uri: str, run: Run, files: list[str], target: str | None) -> str | None:
        entity, project = uri.removeprefix("wandb://").split("/")[:2]
        with self._wandb.init(entity=entity, project=project, job_type="distill", config=run["settings"]) as logged:
            for step, loss in run["losses"]:
                logged.log({"loss": loss}, step=step)
            logged.summary.update(run["metrics"])
            if not target:
                return None
            path, _, alias = target.rpartition(":")
            artifact = self._wandb.Artifact(path.rpartition("/")[2], type="model")
            for file in files:
                artifact.add_file(file)
            return f"{path}:{logged.log_artifact(artifact, aliases=[alias]).wait().version}"

    def _artifact(self, uri: str) -> Any:
        return self._wandb.Api(timeout=15).artifact(uri.removeprefix("wandb://"))


class Mlflow:
    def __init__(self) -> None:
        if not (os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI")):
            raise ValueError("set MLFLOW_TRACKING_URI to the server")  # or it would make an empty store right here
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        import mlflow

        self._mlflow, self._client = mlflow, mlflow.MlflowClient()

    def check(self, uri: str) -> None:
        self._client.search_experiments(max_results=1)

    def pin(self, uri: str) -> str:
        name, is_alias, alias = uri.removeprefix("models:/").partition("@")
        if is_alias:
            return f"models:/{name}/{self._client.get_model_version_by_alias(name, alias).version}"
        name, _, stage = name.partition("/")
        if not (versions := self._client.get_latest_versions(name, None if stage.lower() == "latest" else [stage])):
            raise ValueError(f"no version is in the stage {stage}")
        return f"models:/{name}/{max(int(found.version) for found in versions)}"

    def fetch(self, uri: str, folder: str) -> None:
        Path(folder).mkdir()
        self._mlflow.artifacts.download_artifacts(uri, dst_path=folder)

    def log(self, uri: str, run: Run, files: list[str], target: str | None) -> str | None:
        from mlflow.entities import Metric

        self._mlflow.set_experiment(uri.removeprefix("mlflow://"))
        with self._mlflow.start_run() as logged:
            self._mlflow.log_params(run["settings"])
            losses = [Metric("loss", loss, logged.info.start_time, step) for step, loss in run["losses"]]
            self._client.log_batch(logged.info.run_id, losses)
            self._mlflow.log_metrics(run["metrics"])
            if not target:
                return None
            for file in files:
                self._mlflow.log_artifact(file, "model")
            name, _, alias = target.removeprefix("models:/").partition("@")
            try:
                self._client.create_registered_model(name)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            version = self._client.create_model_version(name, f"{logged.info.artifact_uri}/model", logged.info.run_id)
            self._client.set_registered_model_alias(name, alias, version.version)
            return f"models:/{name}/{version.version}"


def main() -> None:
    registry, action = sys.argv[1:]
    if not importlib.util.find_spec(registry):
        sys.exit(
            f"this needs the extra `{registry}`: pip install '.[{registry}]', or an image with REGISTRIES={registry}"
        )
    answer, scratch = os.fdopen(os.dup(1), "w"), tempfile.mkdtemp(prefix="trimtab-")
    os.dup2(2, 1)  # the clients print as they like
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ.setdefault(name, scratch)
    try:
        client = Wandb() if registry == "wandb" else Mlflow()
        print(json.dumps(getattr(client, action)(**json.load(sys.stdin))), file=answer, flush=True)
    except Exception as error:  # each client has many kinds
        print(" ".join(str(error).split())[:400] or type(error).__name__, file=answer, flush=True)
        sys.exit(1)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
