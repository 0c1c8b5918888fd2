"""Fits an RQ-VAE to embeddings, or gives embeddings the codes of one that was fitted."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from vector_quantize_pytorch import ResidualVQ

from .events import Refusal, tell

_HIDDEN, _LATENT, _BATCH, _TEXTS_AT_ONCE = 384, 128, 1024, 1024
_COMMITMENT, _LEARNING_RATE = 0.25, 2e-3


class RqVae(nn.Module):
    def __init__(self, width: int, levels: int, codebook_size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.encoder = nn.Sequential(nn.Linear(width, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _LATENT))
        self.decoder = nn.Sequential(nn.Linear(_LATENT, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, width))
        # Codes that fall out of use are moved to where the items are, or most of a codebook would die.
        self.quantizer = ResidualVQ(
            dim=_LATENT,
            num_quantizers=levels,
            codebook_size=codebook_size,
            kmeans_init=True,
            decay=0.95,
            dead_code_threshold_ratio=0.12,
            commitment_weight=_COMMITMENT,
        )

    def forward(self, embeddings: torch.Tensor) -> dict[str, torch.Tensor]:
        scaled = (embeddings - self.centre) / self.scale
        latent = nn.functional.layer_norm(self.encoder(scaled), [_LATENT])
        quantized, codes, commitment = self.quantizer(latent)
        errors = (self.decoder(quantized) - scaled).square().mean(1)
        return {"loss": errors.mean() + commitment.mean(), "codes": codes, "errors": errors}


def run(settings: Mapping[str, Any]) -> None:
    work, weights = Path(settings["work"]), Path(settings["weights"])
    if settings["encoder"]:
        np.save(work / "embeddings.npy", _embedded(json.loads((work / "texts.json").read_bytes()), settings))
    embeddings = torch.from_numpy(np.load(work / "embeddings.npy").astype(np.float32))
    torch.manual_seed(settings["seed"])
    if settings["steps"]:
        model = _fitted(embeddings, settings)
        save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, weights)
    stored = load_file(weights)
    if (width := len(stored["centre"])) != embeddings.shape[1]:
        raise Refusal(f"--embeddings: these have {embeddings.shape[1]} values each, and those of the fit had {width}")
    model = RqVae(width, settings["levels"], settings["codebook_size"])
    model.load_state_dict(stored)
    with torch.inference_mode():
        parts = [model.eval()(batch) for batch in embeddings.split(_BATCH)]
    np.savez(
        work / "coded.npz", **{key: torch.cat([part[key] for part in parts]).numpy() for key in ("codes", "errors")}
    )


def _embedded(texts: list[str], settings: Mapping[str, Any]) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        encoder = SentenceTransformer(settings["encoder"], revision=settings["encoder_commit"])
    except (OSError, ValueError) as error:
        raise Refusal(f"--encoder: cannot load {settings['encoder']}: {str(error).splitlines()[0]}") from None
    parts = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        tell(stage="Embedding", done=start, total=len(texts))
        parts.append(encoder.encode(texts[start : start + _TEXTS_AT_ONCE], batch_size=64, normalize_embeddings=True))
    return np.concatenate(parts)


def _fitted(embeddings: torch.Tensor, settings: Mapping[str, Any]) -> RqVae:
    from transformers import Trainer, TrainingArguments

    from .progress import Progress

    model = RqVae(embeddings.shape[1], settings["levels"], settings["codebook_size"])
    model.centre.copy_(embeddings.mean(0))
    model.scale.copy_((embeddings - model.centre).square().mean().sqrt().clamp(min=1e-12))
    arguments = TrainingArguments(
        output_dir=settings["work"],
        max_steps=settings["steps"],
        per_device_train_batch_size=_BATCH,
        dataloader_drop_last=len(embeddings) >= _BATCH,
        learning_rate=_LEARNING_RATE,
        lr_scheduler_type="cosine",
        use_cpu=torch.cuda.device_count() != 1,  # several would each move the codebooks their own way
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=settings["seed"],
    )

    def batch_of(rows: list[int]) -> dict[str, torch.Tensor]:
        return {"embeddings": embeddings[rows]}

    Trainer(model, arguments, batch_of, range(len(embeddings)), callbacks=[Progress("Fitting")]).train()
    model.cpu()
    return model
