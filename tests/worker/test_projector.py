import base64
import json

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from orchestrator.client import embedding_part, session_headers
from orchestrator.shared.worker_api import EMBEDDING_URL_PREFIX
from orchestrator.worker.vision.embeddings import project_part
from orchestrator.worker.vision.families import family_of
from orchestrator.worker.vision.projector import Projector, read_tensors


def projector(folder, scale=1, token_width=2, **config):
    weights = {
        "layers.0.weight": np.float32([[1, 0, 0], [0, -1, 0]]),
        "layers.1.weight": scale * np.ones((4, 2), np.float32),
    }
    save_file(weights | {"layers.1.bias": np.float32([0, 1, 2, 3])}, folder / "projector.safetensors")
    config = {"inputShape": [3], "tokensPerImage": 2, "layers": 2, "activation": "relu"} | config
    (folder / "projector.json").write_text(json.dumps(config))
    return Projector(folder, token_width)


def url(values):
    return embedding_part(values)["image_url"]["url"]


def test_an_embedding_becomes_tokens(tmp_path):
    assert project_part(url([5, 7, 9]), {"p": projector(tmp_path)}, 1).tokens.tolist() == [[[5, 6], [7, 8]]]


def test_keys_cover_the_embedding_and_the_projector_but_not_the_packing(tmp_path):
    first, other = {"p": projector(tmp_path)}, {"p": projector(tmp_path, scale=2)}
    batch = project_part(url(np.float16([[1, 2, 3], [1, 2, 4]])), first, 9).keys
    assert batch[0] != batch[1] and batch[:1] == project_part(url([1, 2, 3]), first, 9).keys
    assert batch[:1] != project_part(url([1, 2, 3]), other, 9).keys


def test_bfloat16_is_read():
    content = save({"x": np.uint16([0x3FC0, 0xC000])}).replace(b'"U16","', b'"BF16","')
    content = (int.from_bytes(content[:8], "little") + 1).to_bytes(8, "little") + content[8:]
    assert read_tensors(content)["x"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (url([1, 2]), r"shape is \[2\]"),
        (url(np.zeros((0, 3))), "shape"),
        (url([[1, 2, 3], [1, np.inf, 3]]), r"NaN or infinity, at index \[1, 1\]"),
        (url([3e38, -3e38, 0]), "too large"),
        (url(np.zeros((3, 3))), "room for 2"),
        (EMBEDDING_URL_PREFIX + "@@", "base64"),
        (EMBEDDING_URL_PREFIX + base64.b64encode(b"\x80\x04pickled").decode(), "not in safetensors format"),
        (EMBEDDING_URL_PREFIX + base64.b64encode(save({"x": np.int64([1, 2, 3])})).decode(), "its type is I64"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_embedding_is_refused(tmp_path, bad, message):
    with pytest.raises(ValueError, match=message):
        project_part(bad, {"p": projector(tmp_path)}, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_width": 576}, "takes 2 tokens of 576"),
        ({"inputShape": [4]}, r"\[outputs, 4\]"),
        ({"layers": 1}, "belong to none"),
        ({"layer": 1}, "unknown field"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        projector(tmp_path, **changes)


def test_qwen3_takes_a_vector_for_each_deepstack_layer():
    config = {
        "model_type": "qwen3_vl",
        "text_config": {"hidden_size": 10},
        "vision_config": {"deepstack_visual_indexes": [1, 2]},
    }
    assert family_of(config).token_width == 30


def test_the_session_follows_the_first_image():
    def session(*rows):
        return session_headers(
            [{"role": "system", "content": "x"}, {"role": "user", "content": list(map(embedding_part, rows))}]
        )

    assert session([1], [2]) == session([1], [3]) != session([2]) and session() == {}
