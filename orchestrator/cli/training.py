"""Runs a training task under a terminal, for `distill` and `semantic-ids`."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.local.engine_env import given_python, training_python
from orchestrator.backends.local.host import claim_idle_gpus
from orchestrator.cli.terminal import progress_bar, say
from orchestrator.distill.catalogue import LEVELS, WEIGHTS, Catalogue
from orchestrator.distill.items import Item
from orchestrator.distill.runner import events_of
from orchestrator.shared.source_names import split_commit
from orchestrator.sizing.profile import Values
from orchestrator.sources.hub import HubError
from orchestrator.sources.resolve import pin


def run_task(
    python: Path | None, task: str, settings: Mapping[str, Any], log: Path, most_gpus: int | None = None
) -> None:
    with ExitStack() as claims:
        gpus = claim_idle_gpus(claims, most_gpus)
        python = given_python(python, "--training-python") if python else training_python(say)
        _show(events_of(python, task, settings, log, gpus))


def _show(events: Iterable[dict[str, Any]]) -> None:
    for (stage, total), group in itertools.groupby(events, lambda event: (event.get("stage"), event.get("total"))):
        if stage and total:
            with progress_bar(stage, total) as advance:
                for event in group:
                    advance(event["done"])
        else:
            for news in filter(None, (event.get("news") for event in group)):
                say(news)


def located_encoder(name: str) -> tuple[str, str | None]:
    """With its commit, so that later items are embedded by the same one."""
    if Path(name).is_dir():
        return str(Path(name).absolute()), None
    with suppress(HubError):  # the cache may have it
        name = pin(name, {})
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
