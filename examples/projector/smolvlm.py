"""SmolVLM's own parts, used as a client's image encoder. Needs torch and transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COMPACT_SIDE = 64


class SmolVlm:
    def __init__(self):
        self.processor = AutoProcessor.from_pretrained(MODEL)
        self.model = (
            AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval().requires_grad_(False)
        )

    def _patch_features(self, pictures, **sizes):
        pixels = self.processor.image_processor([pictures], do_image_splitting=False, return_tensors="pt", **sizes)
        return self.model.model.vision_model(pixel_values=pixels["pixel_values"][0]).last_hidden_state

    def full_embeddings(self, pictures):
        """[pictures, 64, 12288]: all that the model's connector sees."""
        connector = self.model.model.connector
        return torch.cat(
            [connector.pixel_shuffle(self._patch_features([one]), connector.scale_factor) for one in pictures]
        )

    def compact_embeddings(self, pictures):
        """[pictures, 768]: one vector for a thumbnail, standing in for a retrieval embedding."""
        side = {"longest_edge": COMPACT_SIDE}
        return self._patch_features(pictures, size=side, max_image_size=side).mean(1)


def save_projector(folder, tensors, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, Path(folder, "projector.safetensors"))
    Path(folder, "projector.json").write_text(json.dumps({"format": 1, **config}, indent=1) + "\n")
