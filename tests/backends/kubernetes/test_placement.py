import pytest

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.objects import model_objects
from orchestrator.spec.model import Spec
from tests.support.specs import model_section

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ZONE = {"key": "zone", "operator": "In", "values": ["a"]}


def pods(pod=None, engine="gpu", **kubernetes):
    pools = {"prefill": {"gpu": "H100", "pod": pod or {}}, "decode": {"gpu": "l40s"}}
    model = model_section(pools=pools, engine={"kind": engine})
    spec = Spec.model_validate({"models": {"m": model}, "kubernetes": kubernetes})
    deployments = model_objects(Release("r", "n"), spec, "m").deployments
    return [deployments[role]["spec"]["template"]["spec"] for role in pools]


def terms(pod):
    return [term["matchExpressions"] for term in pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]]


def test_each_pool_goes_to_nodes_of_its_type_within_the_users_own_affinity():
    prefill, decode = pods(
        {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [ZONE]}]}}}}
    )
    assert [(zone, gpu["values"][0]) for zone, gpu in terms(prefill)] == [
        (ZONE, name) for name in ("NVIDIA-H100-80GB-HBM3", "nvidia-h100-80gb", "h100")
    ]
    assert terms(decode)[0] == [{"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-L40S"]}]


@pytest.mark.parametrize(
    ("keys", "selector"),
    [
        ({"gpuNodes": {"h100": {"pool": "big"}}}, {"pool": "big"}),
        ({"gpuNodes": {"h100": {}}}, None),
        ({"pod": {"nodeSelector": {"nvidia.com/gpu.product": "NVL"}}}, {"nvidia.com/gpu.product": "NVL"}),
        ({"engine": "mock"}, None),
    ],
)
def test_other_labels_take_the_place_of_the_usual_ones(keys, selector):
    prefill, _ = pods(**keys)
    assert prefill.get("nodeSelector") == selector and "affinity" not in prefill
