"""Models from a real S3-compatible store, SeaweedFS, which runs inside the cluster's network."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.shared.source_names import SourceError
from orchestrator.sources import resolve, s3
from tests.support.client import ask
from tests.support.cluster.network import NODE_IP
from tests.support.cluster.release import Release
from tests.support.deployment import running, trimtab
from tests.support.specs import CONFIG_8B, model_section, shouting_tokenizer, write_spec
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
ENDPOINT = {"AWS_ENDPOINT_URL": f"http://{NODE_IP}:8333"}
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture(scope="module")
def store(mock_python, images, plane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    identity = {"name": "a", "credentials": [{"accessKey": "reader", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ["-dir=.", f"-ip={NODE_IP}", "-s3", "-s3.config=s3.json", "-master.volumeSizeLimitMB=100", "-volume.max=20"]
    with (folder / "log").open("w") as log:
        command = ["setpriv", "--pdeathsig=KILL", plane.programs / "weed", "server", *flags]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    keys = {name.lower(): value for name, value in CREDENTIALS.items()}
    client = boto3.client(
        "s3", endpoint_url=ENDPOINT["AWS_ENDPOINT_URL"], config=Config(retries={"total_max_attempts": 1}), **keys
    )

    def is_up():
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="models")

    try:
        wait_for(is_up, 90, (folder / "log").read_text, pause_s=0.5)
        for path in Path(shouting_tokenizer(folder / "words")).iterdir():
            client.upload_file(str(path), "models", f"words/{path.name}")
        yield client
    finally:
        server.kill()
        server.wait()


def put(store, **files):
    for key, body in files.items():
        store.put_object(Bucket="models", Key=key, Body=body)


def fetch(source, **settings):
    return resolve.fetch(source, ENDPOINT | CREDENTIALS | settings)


def test_a_models_own_files_are_fetched_once_and_new_ones_never_mix_with_them(store):
    weights = bytes(range(256)) * 80_000  # in several parts
    others = {"m/optimizer.pt": b"x", "m/checkpoint-1/model.safetensors": b"x", "m2/other.json": b"{}"}
    put(store, **{"m/config.json": b"{}", "m/model.safetensors": weights}, **others)
    first = fetch("s3://models/m")
    assert {path.name: path.read_bytes() for path in first.iterdir()} == {
        "config.json": b"{}",
        "model.safetensors": weights,
    }
    written = (first / "model.safetensors").stat().st_mtime_ns
    assert fetch("s3://models/m") == first and (first / "model.safetensors").stat().st_mtime_ns == written
    put(store, **{"m/model.safetensors": b"new"})
    assert (fetch("s3://models/m/") / "model.safetensors").read_bytes() == b"new"
    assert (first / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_revision_gets_the_files_that_it_began_with_or_none(store, has_versions):
    bucket = "versioned" if has_versions else "models"
    if has_versions:
        store.create_bucket(Bucket=bucket)
        store.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store.put_object(Bucket=bucket, Key="pinned/config.json", Body=b"old")
    pinned = s3.pin(f"s3://{bucket}/pinned", began_s := time.time())
    assert (fetch(pinned) / "config.json").read_bytes() == b"old"
    wait_for(lambda: time.time() > began_s + 1)  # a store's times are in whole seconds
    for name in ("config.json", "model.safetensors"):
        store.put_object(Bucket=bucket, Key=f"pinned/{name}", Body=b"new")
    if has_versions:
        assert {path.name: path.read_bytes() for path in fetch(pinned).iterdir()} == {"config.json": b"old"}
    else:
        with pytest.raises(SourceError, match="has changed since this revision began"):
            fetch(pinned)


def test_a_folder_that_changes_while_it_is_fetched_is_not_kept(store, tmp_path):
    def is_wanted(name):
        put(store, **{"moving/config.json": b"new"})
        return True

    put(store, **{"moving/config.json": b"old"})
    with pytest.raises(SourceError, match="changed while it was fetched"):
        s3.fetch_folder("s3://models/moving", tmp_path, is_wanted, ENDPOINT | CREDENTIALS)
    assert not list(tmp_path.glob("*/config.json"))


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ("s3://models/word", {}, "holds none of a model's files"),
        ("s3://absent/m", {}, "NoSuchBucket"),
        ("s3://models/words", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
    ],
)
def test_a_failure_names_its_cause(store, source, settings, cause):
    with pytest.raises(SourceError, match=cause):
        fetch(source, **settings)


def test_check_sizes_a_model_in_the_store_and_up_serves_from_it(store, tmp_path):
    put(store, **{"big/config.json": json.dumps(CONFIG_8B | {"num_hidden_layers": 360})})
    run = trimtab("check", write_spec(tmp_path, source="S3://models/big"), env=ENDPOINT | CREDENTIALS)
    assert run.returncode == 2 and "do not fit" in run.stderr
    spec = write_spec(tmp_path, engine={"kind": "mock", "env": ENDPOINT}, simulated={"tokenizer": "s3://models/words"})
    with running(spec, env=CREDENTIALS) as up:
        assert ask(up.url, "hello", 5).text.isupper()


def test_a_pod_fetches_with_credentials_from_a_secret_and_status_says_when_they_are_wrong(store, node):
    def set_credentials(**changes):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": CREDENTIALS | changes}
        node.plane.kubectl("apply", "--filename=-", stdin=json.dumps(secret))

    set_credentials(AWS_SECRET_ACCESS_KEY="wrong")
    patch = {"spec": {"containers": [{"name": "main", "envFrom": [{"secretRef": {"name": "s3"}}]}]}}
    engine = {"kind": "mock", "env": ENDPOINT | {"AWS_EC2_METADATA_DISABLED": "true"}}
    model = model_section(
        engine=engine, pools={"aggregated": {"pod": {"patch": patch}}}, simulated={"tokenizer": "s3://models/words"}
    )
    release, one = Release(node, "s3"), {"replicas": 1}
    release.install({"models": {"m": model}, "kubernetes": {"controller": one, "frontend": one}})
    release.wait_for(lambda: "SignatureDoesNotMatch" in str(release.status()["problems"]))
    set_credentials()
    assert release.wait_until_answered().text.isupper()
