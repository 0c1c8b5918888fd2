"""Run by the engine's Python: writes a tiny mixture-of-experts model with random weights, and a real tokenizer."""

import sys

import torch
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

folder, tokenizer = sys.argv[1], AutoTokenizer.from_pretrained(sys.argv[2])
torch.manual_seed(0)
config = Qwen3MoeConfig(
    vocab_size=len(tokenizer),
    hidden_size=256,
    intermediate_size=256,
    moe_intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    num_experts=4,
    num_experts_per_tok=2,
    max_position_embeddings=2048,
    initializer_range=0.1,  # large enough for the prompt and every expert to change the answer
)
Qwen3MoeForCausalLM(config).save_pretrained(folder)
tokenizer.save_pretrained(folder)
print("{}")
