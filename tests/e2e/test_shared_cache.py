"""The shared tier under real vLLM and LMCache, in a real Valkey and in a folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from orchestrator.control.api.client import ControlClient
from orchestrator.shared.worker_api import SHARED_CACHE_CHUNKS
from tests.support.adapters import make_adapter
from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.specs import QUICK_CPU, SMALL_MODEL, offline_model, write_spec
from tests.support.valkey import valkey, with_valkey_on_path

pytestmark = pytest.mark.timeout(1200)
PROMPT_TOKENS, BLOCK, KV_BYTES_PER_TOKEN = 200, 32, 46_080


def cached(answer):
    return (answer.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def is_hit(answer):
    return cached(answer) >= PROMPT_TOKENS - BLOCK


def chunks(up, call):
    workers = [*up.workers("prefill"), *up.workers("aggregated")]
    return sum(metric(up.port_url(name, "cache_stats"), SHARED_CACHE_CHUNKS, call=call) for name in workers)


def ask_and_await_saving(up, prompt, **options):
    before, answer = chunks(up, "save"), ask(up.url, prompt, 6, **options)
    up.wait_for(lambda: chunks(up, "save") - before >= (answer.usage["prompt_tokens"] - cached(answer)) // BLOCK)
    return answer


def problems(up):
    return " ".join(ControlClient(up.controller).call("GetStatus")["problems"])


@pytest.mark.slow
def test_up_says_how_to_get_valkey(tmp_path):
    spec = write_spec(
        tmp_path,
        source=offline_model(tmp_path, {}),
        engine=QUICK_CPU,
        pools={"aggregated": {}},
        cache={"cpu": "64Mi", "shared": {"size": "64Mi"}},
    )
    run = trimtab("up", spec, "--port=0", f"--logs={tmp_path}", env={"PATH": str(tmp_path)})
    assert run.returncode == 1 and "apt install valkey-server" in run.stderr


@pytest.mark.cpu_engine
def test_no_fault_of_the_store_fails_a_request_and_kv_outlives_its_worker_in_an_upgrade(tmp_path):
    def edit(**engine):
        cache = {"cpu": "128Mi", "shared": {"size": "512Mi"}}
        return write_spec(tmp_path, engine=QUICK_CPU | engine, cache=cache, pools={"aggregated": {"max": 1}})

    with running(edit(maxModelLen=512), env=with_valkey_on_path()) as up:
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            up.signal("shared-cache-0", fault)
            assert ask(up.url, fresh_prompt(40)).text
            if fault == signal.SIGSTOP:
                up.wait_for(lambda: "without its shared cache" in problems(up))
                assert metric(up.metrics, "trimtab_shared_cache_out") == 1
        saved = chunks(up, "save")
        up.wait_for(lambda: ask(up.url, fresh_prompt(40)) and chunks(up, "save") > saved and not problems(up))

        kept, purged = (fresh_prompt(PROMPT_TOKENS) for _ in range(2))
        cold, _ = (ask_and_await_saving(up, prompt) for prompt in (kept, purged))
        edit(maxModelLen=1024)
        up.wait_for(lambda: up.workers("aggregated", None) == ["aggregated-1"], 500)
        assert is_hit(warm := up.wait_until_answered(kept, 6)) and warm.text == cold.text
        status = json.loads(trimtab("status", "--json", "--controller", up.controller).stdout)
        assert status["models"]["m"]["cache_hits"]["shared"] > 0

        assert trimtab("purge", "--controller", up.controller).returncode == 0
        assert cached(ask(up.url, purged, 6)) < BLOCK


@pytest.fixture
def weights(tmp_path):
    """The small model, and a copy in which one value differs."""
    same = Path(snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    other = shutil.copytree(same, tmp_path / "edited")
    with (other / "model.safetensors").open("r+b") as file:
        file.seek(-5000, 2)
        file.write(b"\x00\x3f")
    return str(other)


@pytest.mark.cpu_engine
def test_deployments_on_one_store_share_no_kv_of_other_weights_types_adapters_or_clients(tmp_path, weights):
    prompt = fresh_prompt(PROMPT_TOKENS)
    web, mobile = ({"x-api-key": f"sk-{name}-0123456789abcdef"} for name in ("web", "mobile"))

    def deployment(name, adapter_seed=None, **keys):
        (folder := tmp_path / name).mkdir()
        (folder / "keys").write_text(f"web: {web['x-api-key']}\nmobile: {mobile['x-api-key']}")
        if adapter_seed is not None:
            make_adapter(folder / "lora", seed=adapter_seed)
            keys["adapters"] = {"tuned": "./lora"}
        usual = {"engine": QUICK_CPU, "pools": {"aggregated": {"max": 1}}}
        cache = {"cpu": "128Mi", "shared": {"url": server.url}}
        return running(write_spec(folder, {"gateway": {"keysFile": "keys"}}, cache=cache, **usual | keys))

    def is_stored_apart(up, **options):
        before = int(server.call("dbsize"))
        answer = ask_and_await_saving(up, prompt, **options)
        return cached(answer) < BLOCK and int(server.call("dbsize")) - before >= PROMPT_TOKENS // BLOCK - 1

    with valkey() as server:
        with deployment("first", adapter_seed=0) as up:
            cold = ask_and_await_saving(up, prompt, headers=web)
            assert is_stored_apart(up, headers=web, model="tuned")
            assert "p%40ss" not in up.output() + "".join(log.read_text() for log in up.logs.glob("*.log"))
        with deployment("second", adapter_seed=1) as up:
            assert is_hit(warm := ask(up.url, prompt, 6, headers=web)) and warm.text == cold.text
            assert is_stored_apart(up, headers=web, model="tuned") and is_stored_apart(up, headers=mobile)
        with deployment("weights", source=weights) as up:
            assert is_stored_apart(up, headers=web)
        with deployment("type", engine=QUICK_CPU | {"dtype": "bfloat16"}) as up:
            assert is_stored_apart(up, headers=web)


@pytest.mark.cpu_engine
@pytest.mark.much_memory
def test_through_a_folder_verify_proves_a_hit_across_workers_and_the_cap_holds(tmp_path):
    cap, pools = 32 * 2**20, {"prefill": {"min": 2, "max": 2}, "decode": {"max": 1}}
    cache = {"cpu": "128Mi", "shared": {"path": "kv", "size": cap}}
    with running(write_spec(tmp_path, engine=QUICK_CPU, pools=pools, cache=cache)) as up:
        assert up.verify()["shared tier"] == "pass"
        for _ in range(3):
            ask_and_await_saving(up, fresh_prompt(PROMPT_TOKENS))
        assert chunks(up, "save") * BLOCK * KV_BYTES_PER_TOKEN > cap
        up.wait_for(lambda: sum(file.stat().st_size for file in tmp_path.glob("kv/*/*.kv")) <= cap)
        assert metric(up.port_url("prefill-1"), "dynamo_component_uptime_seconds") > 0  # to choose who leaves
