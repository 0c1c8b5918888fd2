"""A real MLflow server, and a stand-in for that of Weights & Biases, which cannot be run by oneself."""

import json
import os
import re
import signal
import socket
import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress
from importlib.metadata import version

import httpx
from aiohttp import BasicAuth, web
from uv import find_uv_bin

from tests.support.fake_server import serving
from tests.support.waiting import wait_for

RESULT = {"settings": {"rank": 16}, "losses": [(1, 2.0), (2, 0.25)], "models": {"student": {"agreement": 0.75}}}
WANDB_KEY = "k" * 40
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def mlflow_program():
    """Installed apart: the server needs far more than the client."""
    command = [find_uv_bin(), "tool", "run", "--quiet", "--no-config", f"mlflow@{version('mlflow-skinny')}"]
    subprocess.run([*command, "--version"], check=True, capture_output=True, env=os.environ | _QUIET)
    return [*command[:3], "--offline", *command[3:]]


@contextmanager
def running_mlflow(program, folder, host="127.0.0.1"):
    """Yields the variables that its clients need."""
    with socket.create_server((host, 0)) as free:
        url = f"http://{host}:{(port := free.getsockname()[1])}"

    def is_up():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/health").is_success

    flags = [f"--host={host}", f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
    with (folder / "mlflow.log").open("w") as log:
        server = subprocess.Popen(
            [*program, "server", *flags], cwd=folder, env=os.environ | _QUIET, stdout=log, stderr=log, process_group=0
        )
    try:
        wait_for(is_up, 180, (folder / "mlflow.log").read_text, pause_s=0.5)
        yield {"MLFLOW_TRACKING_URI": url}
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class Wandb:
    """Answers the GraphQL operations that the real client uses to log a run, and to publish and fetch an artifact."""

    def __init__(self):
        self.url, self.files, self.aliases, self.artifacts = "", {}, {}, []
        self.streamed = defaultdict(str)

    async def handle(self, request):
        if request.path.startswith("/files/") and request.path.endswith("/file_stream"):
            for name, part in (await request.json()).get("files", {}).items():
                self.streamed[name] += "\n".join(part["content"])
            return web.json_response({})
        if request.method == "PUT":
            self.files[request.path] = await request.read()
            return web.Response()
        if request.method == "GET":
            return web.Response(body=self.files[request.path])
        if BasicAuth.decode(request.headers["Authorization"]).password != WANDB_KEY:
            return web.json_response({"errors": [{"message": "user is not logged in"}]}, status=401)
        body = await request.json()
        operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
        variables = body.get("variables") or {}
        return web.json_response({"data": getattr(self, operation, lambda _: {})(variables.get("input", variables))})

    def _viewer(self, _):
        return {"viewer": {"id": "u", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    Viewer = GetViewer = GetDefaultEntity = _viewer

    def UpsertBucket(self, given):
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        return {
            "upsertBucket": {"bucket": {"id": "b", "name": given.get("name"), "displayName": "run", "project": project}}
        }

    def CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.url}/run/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": None}

    def CreateArtifact(self, given):
        self.artifacts.append(given)
        self.aliases |= {alias["alias"]: len(self.artifacts) - 1 for alias in given["aliases"]}
        made = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": made}}

    def CreateArtifactManifest(self, given):
        file = {"id": "f", "uploadUrl": f"{self.url}/{given['artifactID']}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}

    def CreateArtifactFiles(self, given):
        nodes = [
            {
                "uploadUrl": f"{self.url}/{it['artifactID']}/{it['name']}",
                "uploadHeaders": [],
                "artifact": {"id": it["artifactID"]},
            }
            for it in given["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def CommitArtifact(self, given):
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}

    def ArtifactByID(self, given):
        return {"artifact": self._artifact(int(given["id"]))}

    def ArtifactMembershipByName(self, given):
        if (index := self._index(given["name"].partition(":")[2])) is None:
            return {"project": {"artifactCollectionMembership": None}}
        artifact = self._artifact(index)
        membership = {"__typename": "ArtifactCollectionMembership", "id": "c", "versionIndex": index, "aliases": []}
        membership |= {"artifactCollection": artifact["artifactSequence"], "artifact": artifact}
        return {"project": {"artifactCollectionMembership": membership | {"createdAt": artifact["createdAt"]}}}

    def FetchArtifactManifest(self, given):
        return {"artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/{given['id']}/manifest"}}}}

    def GetArtifactMembershipFileUrls(self, given):
        index = self._index(given["alias"])
        names = json.loads(self.files[f"/{index}/manifest"])["contents"]
        edges = [{"node": {"__typename": "File", "name": it, "directUrl": f"{self.url}/{index}/{it}"}} for it in names]
        files = {"pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}, "edges": edges}
        return {
            "project": {
                "artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
            }
        }

    def _index(self, alias):
        return int(alias[1:]) if re.fullmatch(r"v\d+", alias) else self.aliases.get(alias)

    def _artifact(self, index):
        given, project = (
            self.artifacts[index],
            {"id": "p", "internalId": "p", "name": "project", "entity": {"name": "team"}},
        )
        sequence = {"__typename": "ArtifactSequence", "name": given["artifactCollectionName"], "project": project}
        return dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")) | {
            "__typename": "Artifact",
            "id": str(index),
            "artifactSequence": sequence,
            "versionIndex": index,
            "artifactType": {"name": "model"},
            "ttlDurationSeconds": -1,
            "ttlIsInherited": True,
            "tags": [],
            "aliases": [],
            "state": "COMMITTED",
            "size": 1,
            "fileCount": 1,
            "digest": given["digest"],
            "digestAlgorithm": given.get("digestAlgorithm"),
            "createdAt": "2026-01-01T00:00:00",
        }


@contextmanager
def running_wandb():
    stand_in = Wandb()
    with serving(stand_in.handle) as stand_in.url:
        yield stand_in, {"WANDB_BASE_URL": stand_in.url, "WANDB_API_KEY": WANDB_KEY}
