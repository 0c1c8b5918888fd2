import json
import os
from pathlib import Path

import pytest

from orchestrator.backends.local.model_files import model_folder, with_local_parts
from orchestrator.errors import InputError
from orchestrator.shared.source_names import MOCK_TOKENIZER, split_commit
from orchestrator.sources.hub import HubError, pin
from orchestrator.sources.resolve import fetch
from orchestrator.spec.model import Model
from tests.support.specs import SMALL_MODEL, model_section, shouting_tokenizer

SHARDED = {
    "config.json": "{}",
    "tokenizer.json": "{}",
    "chat_template.jinja": "template",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}),
    "one.safetensors": "1",
    "two.safetensors": "2",
}


def fetched(source):
    return {path.name: path.read_text() for path in fetch(source).iterdir()}


def model(**keys):
    return Model.model_validate(model_section(**keys))


def test_a_plain_test_has_no_hub_and_no_cache_of_it():
    assert os.environ["HF_HUB_OFFLINE"] == "1" and not any(Path(os.environ["HF_HOME"]).iterdir())
    with pytest.raises(HubError, match="offline mode is enabled"):
        fetch(SMALL_MODEL, with_weights=False)


def test_a_commit_is_split_from_a_hub_id_and_never_from_a_folder():
    sources = ("a/b", "a/b@c", "/models/a@b")
    assert list(map(split_commit, sources)) == [("a/b", None), ("a/b", "c"), ("/models/a@b", None)]


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_pinned_source_gives_the_same_files_after_a_new_commit(hub, lists_files):
    hub.lists_files, first = lists_files, hub.commit("org/m", SHARDED)
    pinned = pin("org/m", 5)
    hub.commit("org/m", SHARDED | {"two.safetensors": "new"})
    assert pinned == f"org/m@{first}" and fetched(pinned) == SHARDED
    assert fetched("org/m")["two.safetensors"] == "new"


@pytest.mark.parametrize("lists_files", [True, False])
def test_cached_files_serve_while_the_hub_is_out_of_reach(hub, lists_files):
    hub.lists_files, commit = lists_files, hub.commit("org/m", SHARDED)
    fetched("org/m")
    hub.is_up = False
    assert fetched("org/m") == fetched(f"org/m@{commit}") == SHARDED


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_cache_that_lacks_a_shard_is_not_taken_for_the_model(hub, lists_files):
    hub.lists_files = lists_files
    hub.commit("org/m", SHARDED)
    Path(fetch("org/m"), "two.safetensors").unlink()
    hub.is_up = False
    with pytest.raises(HubError, match="not all in the cache"):
        fetched("org/m")


def test_a_hub_that_cannot_list_unusual_files_is_named_as_the_cause(hub):
    hub.lists_files = False
    hub.commit("org/m", {"config.json": "{}", "unusual.safetensors": "1"})
    with pytest.raises(HubError, match="did not list org/m"):
        fetched("org/m")


def test_a_commit_that_does_not_exist_is_refused_and_no_other_is_taken(hub):
    hub.commit("org/m", SHARDED)
    fetched("org/m")
    with pytest.raises(InputError, match=r"models\.m\.source: .*Revision Not Found"):
        model_folder("m", model(source=f"org/m@{'0' * 40}"), print)


@pytest.mark.parametrize("lists_files", [True, False])
def test_on_one_machine_later_workers_get_the_adapters_and_projectors_of_the_start(hub, lists_files):
    hub.lists_files = lists_files
    hub.commit("org/a", {"adapter_config.json": "{}", "adapter_model.safetensors": "old"})
    hub.commit("org/p", {"projector.json": "{}", "projector.safetensors": "old"})
    local = with_local_parts("m", model(adapters={"a": "org/a"}, vision={"projectors": {"p": "org/p"}}), print)
    hub.commit("org/a", {"adapter_config.json": "{}", "adapter_model.safetensors": "new"})
    hub.commit("org/p", {"projector.json": "{}", "projector.safetensors": "new"})
    assert (fetch(local.adapters["a"]) / "adapter_model.safetensors").read_text() == "old"
    assert (fetch(local.vision.projectors["p"]) / "projector.safetensors").read_text() == "old"


def test_mock_takes_a_named_tokenizer_or_its_folders_own_and_otherwise_ours(hub, tmp_path):
    def tokenizer(**keys):
        return (model_folder("m", model(engine={"kind": "mock"}, **keys), print) / "tokenizer.json").read_text()

    hub.commit("org/m", SHARDED)
    ours, own = fetch(MOCK_TOKENIZER, with_weights=False), Path(shouting_tokenizer(tmp_path))
    assert tokenizer(source="org/m") == (ours / "tokenizer.json").read_text()
    assert tokenizer(source=str(own)) == (own / "tokenizer.json").read_text() != tokenizer()
    assert tokenizer(source=str(own), simulated={"tokenizer": "org/m"}) == SHARDED["tokenizer.json"]
