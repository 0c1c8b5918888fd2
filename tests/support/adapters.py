import json

import numpy as np
from safetensors.numpy import save_file


def make_adapter(folder, layers=30, inputs=576, outputs=192, prefix="model", seed=0):
    """A random LoRA adapter on `v_proj`. The defaults fit the small model."""
    folder.mkdir()
    rng, weights = np.random.default_rng(seed), {}
    for layer in range(layers):
        for name, shape in (("lora_A", (8, inputs)), ("lora_B", (outputs, 8))):
            key = f"base_model.model.{prefix}.layers.{layer}.self_attn.v_proj.{name}.weight"
            weights[key] = rng.normal(0, 0.2, shape).astype(np.float32)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
