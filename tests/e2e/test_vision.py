"""SmolVLM on the real CPU engine, through separate pools with both cache tiers."""

import httpx
import numpy as np
import pytest

from orchestrator.client import embedding_part
from orchestrator.control.api.client import ControlClient
from orchestrator.shared.prometheus import PROMPT_TOKENS
from orchestrator.signals.worker_metrics import TIER_HITS
from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running
from tests.support.specs import QUICK_CPU, write_spec
from tests.support.vision import SMOLVLM, ask_about, colour_of, image_host, make_assets, unseen_picture

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cpu_python):
    folder = tmp_path_factory.mktemp("vision")
    make_assets(cpu_python, "smolvlm", folder, *range(3))
    return folder


@pytest.fixture(scope="module")
def embeddings(folder):
    return np.load(folder / "full.npy")


@pytest.fixture(scope="module")
def up(folder):
    spec = write_spec(
        folder,
        source=SMOLVLM,
        engine=QUICK_CPU | {"maxModelLen": 512, "kvCacheSize": "28Mi", "env": {"DYN_MM_ALLOW_INTERNAL": "1"}},
        pools={"prefill": {"max": 1}, "decode": {"max": 1}},
        cache={"cpu": "256Mi", "disk": {"size": "1Gi", "path": "kv"}},
        vision={"projectors": {"full": "./full"}, "maxImages": 2, "maxEmbeddings": 3},
    )
    with running(spec) as deployment:
        yield deployment


def cached(answer):
    return (answer.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


@pytest.mark.parametrize("index", range(2))
def test_it_answers_correctly_and_the_same_from_embeddings_as_from_pixels(up, embeddings, index):
    from_pixels = ask_about(up.url, [unseen_picture(index)])
    from_embedding = ask_about(up.url, [embedding_part(embeddings[index])])
    assert colour_of(index) in from_pixels.text.lower()
    assert (from_embedding.text, from_embedding.usage["prompt_tokens"]) == (
        from_pixels.text,
        from_pixels.usage["prompt_tokens"],
    )


def test_a_batch_separate_parts_and_a_mix_with_pixels_are_the_same_prompt(up, embeddings):
    first, second = map(embedding_part, embeddings[:2])
    answers = [
        ask_about(up.url, parts)
        for parts in ([embedding_part(embeddings[:2])], [first, second], [first, unseen_picture(1)])
    ]
    assert len({(answer.text, answer.usage["prompt_tokens"]) for answer in answers}) == 1
    assert cached(answers[1]) >= 128


def test_different_embeddings_share_no_kv_in_any_tier_and_a_repeat_hits_each(up, embeddings):
    server, mine = up.port_url("prefill-0", "cache_stats"), embedding_part(embeddings[2])
    text = ask_about(up.url, [mine]).text
    for number, tier in enumerate(("engine", "RAM", "disk")):
        if tier != "engine":
            for _ in range(2):
                ask(up.url, fresh_prompt(330))
        if tier == "disk":
            up.clear_ram_tier("prefill-0")
        before = {name: metric(server, hits) for name, hits in TIER_HITS.items()}
        other = embeddings[2].copy()
        other[-1, number] += 1
        assert cached(ask_about(up.url, [embedding_part(other)])) == 0
        again = ask_about(up.url, [mine])
        assert (again.text, cached(again) >= 64) == (text, True)
        up.wait_for(
            lambda tier=tier, before=before: tier == "engine" or metric(server, TIER_HITS[tier]) >= before[tier] + 64,
            20,
        )
    hits = ControlClient(up.controller).call("GetStatus", with_cache_hits=True)["models"]["m"]["cache_hits"]
    assert all(hits[tier] > 0 for tier in ("engine", "RAM", "disk"))


def test_an_image_is_its_content_and_not_its_url(up):
    first, second = unseen_picture(4), unseen_picture(6)
    with image_host() as host:
        host.show(first)
        assert colour_of(4) in ask_about(up.url, [host.part()]).text.lower()
        assert cached(ask_about(up.url, [host.part("other.png")])) >= 64

        host.show(second, first)  # a second fetch, by decode, would get the old one
        changed = ask_about(up.url, [host.part()])
        assert (colour_of(6) in changed.text.lower(), cached(changed), host.fetches) == (True, 0, 1)

        for _ in range(2):  # which leaves both pictures to the tiers
            ask(up.url, fresh_prompt(330))
        host.show(second)
        loaded = metric(up.port_url("prefill-0"), PROMPT_TOKENS, source="external_kv_transfer")
        assert ask_about(up.url, [host.part()]).text == changed.text
        up.wait_for(lambda: metric(up.port_url("prefill-0"), PROMPT_TOKENS, source="external_kv_transfer") > loaded, 20)

        host.show()
        with pytest.raises(AssertionError, match=r"image 1: .*404"):
            ask_about(up.url, [host.part()])


def test_a_clients_image_id_is_no_cache_key(up):
    ask_about(up.url, [unseen_picture(0) | {"uuid": "shared"}])
    assert colour_of(1) in ask_about(up.url, [unseen_picture(1) | {"uuid": "shared"}]).text.lower()


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_item_gets_a_400_that_names_it_and_harms_no_other_request(up, embeddings, stream):
    good, picture = embedding_part(embeddings[0]), unseen_picture(0)

    def at(url):
        return {"type": "image_url", "image_url": {"url": url}}

    cases = {
        "image 2, an embedding: its shape": [good, embedding_part(np.zeros(5))],
        "image 1, an embedding: it holds NaN": [embedding_part(embeddings[0] * np.nan)],
        "image 1, an embedding: its base64": [at(good["image_url"]["url"][:101])],
        "image 2, an embedding: it has 3 embeddings": [good, embedding_part(embeddings)],
        "image 2: ": [picture, at(picture["image_url"]["url"][:102])],
        "image 3: at most 2": [picture] * 3,
    }
    for message, parts in cases.items():
        body = {"model": "m", "messages": [{"role": "user", "content": parts}], "stream": stream}
        answer = httpx.post(f"{up.url}/v1/chat/completions", json=body, timeout=60)
        assert (answer.status_code, message in answer.text) == (400, True), answer.text
    assert colour_of(0) in ask_about(up.url, [good]).text.lower()
