"""Small specs, built from the keys that a test cares about."""

import json

import numpy as np
import yaml

from orchestrator.sizing.profile import Profile
from orchestrator.sources.mock_tokenizer import write_tokenizer
from orchestrator.spec.load import load_spec

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_CPU = {"kind": "cpu", "dtype": "float32"}  # many CPUs only emulate bfloat16, several times as slowly
# An 8B model: 147,456 bytes of KV per token.
CONFIG_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def model_section(**keys):
    return {"source": SMALL_MODEL, "targets": {"ttft": "2s", "itl": "50ms"}} | keys


def write_spec(folder, top=None, **keys):
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump({"models": {"m": model_section(**keys)}} | (top or {}), sort_keys=False))
    return path


def offline_model(folder, config=CONFIG_8B):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps(config))
    return str(folder / "model")


def shouting_tokenizer(folder):
    """A tokenizer's folder that is told from trimtab's own by its answers, which are in capitals."""
    made = write_tokenizer(folder)
    tokenizer = json.loads((made / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {
        piece.upper() if 1000 <= index < 2000 else piece: index for piece, index in vocabulary.items()
    }
    (made / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(made)


def load_offline(folder, top=None, **keys):
    return load_spec(write_spec(folder, top, source=offline_model(folder), **keys))


def linear_profile(folder, ms_per_prompt_token=0.25, step_ms=20, ms_per_kv_token=0.0002):
    """Made-up hardware whose step times grow in a straight line."""
    prompts, kv, contexts = np.linspace(0, 65_536, 9), np.linspace(0, 400_000, 9), np.array([1.0, 65_536])
    steps = np.repeat((step_ms + kv * ms_per_kv_token)[:, None], len(contexts), axis=1)
    Profile(prompts, step_ms + prompts * ms_per_prompt_token, kv, contexts, steps).save(folder / "profile.npz")
    return str(folder / "profile.npz")
