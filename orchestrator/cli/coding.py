"""Runs the quantizer on items, and keeps their codes."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.cli.training import run_task
from orchestrator.spec.profile import Values
from orchestrator.teaching.catalogue import LEVELS, WEIGHTS, Catalogue
from orchestrator.teaching.items import Item
from orchestrator.worker.download import HubError, pin, split_commit

_HUB_TIMEOUT_S = 10


def located_encoder(name: str) -> tuple[str, str | None]:
    """With its commit, so that later items are embedded by the same one."""
    if Path(name).is_dir():
        return str(Path(name).absolute()), None
    with suppress(HubError):  # the cache may have it
        name = pin(name, _HUB_TIMEOUT_S)
    return split_commit(name)


def code_items(
    catalogue: Catalogue,
    items: Sequence[Item],
    given: Values | None,
    python: Path | None,
    steps: int = 0,
    seed: int = 0,
) -> dict[str, Any]:
    """With `steps`, the quantizer is fitted to them first. Returns what their codes are worth."""
    fit, size = catalogue.fit, catalogue.fit.codebook_size
    with tempfile.TemporaryDirectory(prefix="trimtab-") as work:
        if given is None:
            Path(work, "texts.json").write_text(json.dumps([item.label for item in items]))
        else:
            np.save(Path(work, "embeddings.npy"), given)
        settings = {"work": work, "weights": catalogue.folder / WEIGHTS, "steps": steps, "seed": seed}
        settings |= {
            "levels": LEVELS,
            "codebook_size": size,
            "encoder": fit.encoder,
            "encoder_commit": fit.encoder_commit,
        }
        run_task(python, "quantizer", settings, catalogue.folder / "training.log", most_gpus=1)
        with np.load(Path(work, "coded.npz")) as coded:
            codes, errors = coded["codes"], coded["errors"]
    catalogue.add(items, codes.tolist())
    catalogue.save()
    return {
        "items": len(codes),
        "codebook_size": size,
        "codebook_use": [len(np.unique(level)) / size for level in codes.T],
        "reconstruction_error": float(errors.mean()),  # squared, as a share of the embeddings' variance
        "collisions": sum("<d_" in item.code for item in items),
    }
