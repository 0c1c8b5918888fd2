import json

from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from tests.support.launch import PORTS, flags, site_for

CACHE = {"cpu": "200Gi", "disk": {"size": "1Ti", "path": "/mnt/nvme"}}


def worker_flags(folder, role, **keys):
    return flags(worker_command(site_for(folder, **keys), role, PORTS))


def test_router_engines_and_cache_share_one_block_size(tmp_path):
    site = site_for(tmp_path, engine={"blockSize": 128}, cache=CACHE)
    prefill, decode = (flags(worker_command(site, role, PORTS)) for role in (Role.PREFILL, Role.DECODE))
    assert flags(frontend_command(site, "127.0.0.1", 8000))["kv-cache-block-size"] == "128"
    assert prefill["block-size"] == decode["block-size"] == "128"
    assert "--chunk-size=128" in json.loads(prefill["cache-server"])


def test_one_setting_drives_both_ends_of_kv_routing(tmp_path):
    assert json.loads(worker_flags(tmp_path, Role.PREFILL)["kv-events-config"])["enable_kv_cache_events"]
    assert "kv-events-config" not in worker_flags(tmp_path, Role.PREFILL, router={"mode": "round-robin"})


def test_only_workers_that_read_prompts_offload(tmp_path):
    def connectors(role, **keys):
        config = json.loads(worker_flags(tmp_path, role, cache=CACHE, **keys)["kv-transfer-config"])
        parts = (
            config["kv_connector_extra_config"]["connectors"]
            if config["kv_connector"] == "MultiConnector"
            else [config]
        )
        return [(part["kv_connector"], part["kv_role"]) for part in parts]

    assert connectors(Role.PREFILL) == [("LMCacheMPConnector", "kv_both"), ("NixlConnector", "kv_producer")]
    assert connectors(Role.DECODE) == [("NixlConnector", "kv_consumer")]
    assert connectors(Role.AGGREGATED, pools={"aggregated": {}}) == [("LMCacheMPConnector", "kv_both")]


def test_extra_arguments_and_environment_reach_their_pool_only(tmp_path):
    site = site_for(tmp_path, pools={"prefill": {"gpus": 4, "args": ["--max-num-seqs=7"], "env": {"A": 1}}})
    prefill, decode = (worker_command(site, role, PORTS) for role in (Role.PREFILL, Role.DECODE))
    assert (flags(prefill)["max-num-seqs"], flags(prefill)["tensor-parallel-size"], prefill.environment["A"]) == (
        "7",
        "4",
        "1",
    )
    assert "max-num-seqs" not in flags(decode) and "A" not in decode.environment
    assert prefill.environment["PYTHONHASHSEED"] == decode.environment["PYTHONHASHSEED"] == "0"


def test_stored_kv_is_tied_to_its_layout(tmp_path):
    def layout(**engine):
        return worker_flags(tmp_path, Role.PREFILL, cache=CACHE, engine=engine)["disk-layout"]

    assert layout() == layout(drainTimeout="5s") != layout(kvCacheDtype="fp8")
