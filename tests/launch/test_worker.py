import json
from contextlib import ExitStack

import pytest

from orchestrator.backends.kubernetes import pods
from orchestrator.backends.local.pool import claim_worker_ports
from orchestrator.launch.command import PORTS_PER_WORKER
from orchestrator.launch.frontend import frontend_command
from orchestrator.launch.worker import worker_command
from orchestrator.pools import Role
from tests.support.launch import PORTS, flags, site_for
from tests.support.specs import CONFIG_8B

SPARSE = CONFIG_8B | {"num_experts": 8, "moe_intermediate_size": 1024}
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
    assert layout() != layout(image="engine:2")


def test_gpus_are_shared_out_between_ranks_and_tensor_parallelism(tmp_path):
    pool = {"gpus": 8, "dataParallel": 4, "expertParallel": True}
    keys = {"pools": {"decode": pool}, "engine": {"kvCacheSize": "40Gi"}}
    decode, prefill = (worker_flags(tmp_path, role, config=SPARSE, **keys) for role in (Role.DECODE, Role.PREFILL))
    assert (decode["tensor-parallel-size"], decode["data-parallel-size"]) == ("2", "4")
    assert decode["kv-cache-memory-bytes"] == str(5 * 2**30)
    assert "enable-expert-parallel" in decode.keys() - prefill.keys()


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_no_ranks_port_is_anothers_in_a_pod_or_on_one_machine(tmp_path, ranks):
    site = site_for(tmp_path, cache=CACHE, pools={"prefill": {"gpus": ranks, "dataParallel": ranks}})

    def listened_on(ports):
        command = worker_command(site, Role.PREFILL, ports)
        events = json.loads(flags(command)["kv-events-config"])["endpoint"].rpartition(":")[2]
        bases = [events, *map(command.environment.get, ["VLLM_NIXL_SIDE_CHANNEL_PORT", "DYN_FORWARDPASS_METRIC_PORT"])]
        per_rank = [int(base) + rank for base in bases for rank in range(ranks)]
        assert max(per_rank) < ports.system + PORTS_PER_WORKER
        return [*per_rank, ports.system, ports.cache_stats, ports.cache_requests, ports.cache_http, ports.cache_metrics]

    with ExitStack() as claims:
        workers = [pods.PORTS, *(claim_worker_ports(claims) for _ in range(60))]
        used = [port for ports in workers for port in listened_on(ports)]
    assert len(set(used)) == len(used)
    assert (pods.PORTS.system, pods.PORTS.cache_stats) == (9090, 9097)


def test_the_cache_server_has_a_thread_for_each_gpu(tmp_path):
    pools = {"prefill": {"gpus": 4, "dataParallel": 2}}
    assert "--max-workers=4" in json.loads(
        worker_flags(tmp_path, Role.PREFILL, cache=CACHE, pools=pools)["cache-server"]
    )


def test_a_hybrid_model_needs_no_settings_that_depend_on_reading_its_configuration(tmp_path):
    command = worker_command(site_for(tmp_path, cache=CACHE), Role.PREFILL, PORTS)
    assert command.environment["VLLM_SSM_CONV_STATE_LAYOUT"] == "DS"
    assert "--separate-object-groups" in json.loads(flags(command)["cache-server"])


@pytest.mark.parametrize("pools", [{}, {"aggregated": {}}])
def test_kv_that_cannot_be_loaded_is_computed_in_every_pool(tmp_path, pools):
    site = site_for(tmp_path, cache={"cpu": "200Gi"}, pools=pools)
    for role in site.model.pools.by_role():
        outermost = json.loads(flags(worker_command(site, role, PORTS))["kv-transfer-config"])
        assert outermost["kv_load_failure_policy"] == "recompute"


@pytest.mark.parametrize(
    ("keys", "jobs"),
    [
        ({}, "1"),
        ({"cache": {"cpu": "200Gi"}}, "1"),
        ({"pools": {"prefill": {"memory": "64Gi"}}}, "7"),
        ({"pools": {"prefill": {"gpus": 8}, "decode": {"gpus": 8}}}, "4"),
        ({"engine": {"env": {"MAX_JOBS": "12"}}}, "12"),
    ],
)
def test_a_worker_compiles_as_many_kernels_at_once_as_its_memory_holds(tmp_path, keys, jobs):
    assert worker_command(site_for(tmp_path, **keys), Role.PREFILL, PORTS).environment["MAX_JOBS"] == jobs
