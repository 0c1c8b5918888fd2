"""A `config.json`, in which each family of models has its own names for the same things."""

from collections.abc import Mapping
from typing import Any

_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")


class Config(dict[str, Any]):
    @classmethod
    def of_language_model(cls, outer: Mapping[str, Any]) -> "Config":
        config = cls(outer)
        for section in _LANGUAGE_MODEL:
            config.update({key: value for key, value in (config.get(section) or {}).items() if value is not None})
        return config

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of these keys that is set."""
        value = next((self[name] for name in names if self.get(name)), default)
        if value is None or int(value) < 0:
            raise ValueError(f"no usable {names[0]}")
        return int(value)

    def is_family(self, *beginnings: str) -> bool:
        return str(self.get("model_type")).startswith(beginnings)

    @property
    def hidden(self) -> int:
        return self.number("hidden_size", "n_embd", "n_embed", "d_model")

    @property
    def heads(self) -> int:
        return self.number("num_attention_heads", "n_head", "n_heads")

    @property
    def kv_heads(self) -> int:
        if self.get("multi_query") and not self.get("new_decoder_architecture"):
            return 1
        return self.number("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=self.heads)

    @property
    def head_size(self) -> int:
        return self.number("head_dim", "attention_head_dim", "kv_channels", default=self.hidden // self.heads)

    @property
    def experts(self) -> int:
        """Routed ones. 0 in a dense model."""
        count = self.number("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", default=0)
        return count if count > 1 else 0

    @property
    def context_tokens(self) -> int | None:
        return self.number("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=0) or None
