"""A tiny random Qwen2-VL behind the gateway, twice: on split pools with few KV blocks, and on an aggregated worker."""

import pytest
import yaml

from tests.support.adapters import make_adapter
from tests.support.deployment import running
from tests.support.differential import AGGREGATED, DISAGGREGATED
from tests.support.specs import QUICK_CPU, model_section
from tests.support.vision import make_assets

_KV_BYTES_PER_TOKEN = 2048


@pytest.fixture(scope="session")
def up(tmp_path_factory, cpu_python):
    folder = tmp_path_factory.mktemp("differential")
    make_assets(cpu_python, "qwen", folder)
    make_adapter(folder / "lora", layers=2, inputs=128, outputs=128, prefix="model.language_model")
    template = folder / "model/chat_template.jinja"
    shown = "{{ reasoning_effort | default('') }}{{ 'Think.' if enable_thinking }}{{ 'Wave.' if tools }}"
    template.write_text(shown + template.read_text())

    def model(name, kv_tokens, **pools):
        return model_section(
            source="./model",
            engine=QUICK_CPU | {"maxModelLen": 384, "kvCacheSize": kv_tokens * _KV_BYTES_PER_TOKEN},
            targets={"ttft": "60s", "itl": "2s"},
            adapters={f"{name}-tuned": "./lora"},
            toolCallParser="hermes",
            vision={"maxImages": 2},
            pools=pools,
        )

    models = {
        DISAGGREGATED: model(DISAGGREGATED, 576, prefill={"initial": 2}, decode={"max": 1}),
        AGGREGATED: model(AGGREGATED, 4096, aggregated={"max": 1}),
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
    with running(folder / "spec.yaml", "--advisory", env={"DYN_MM_ALLOW_INTERNAL": "1"}) as deployment:
        yield deployment
