"""Semantic IDs for a real catalogue: python -m benchmarks.semantic_ids BOOKS.csv FOLDER [--student]

The file has the columns id, title and authors. With --student, one student learns from titles and another from codes.
"""

import argparse
import json
import random
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from orchestrator.backends.local.engine_env import training_python
from orchestrator.distill.catalogue import LEVELS, Catalogue, has_catalogue
from orchestrator.sources.resolve import fetch
from tests.support.deployment import trimtab
from tests.support.lessons import write_lesson
from tests.support.specs import SMALL_MODEL

EXAMPLES = 400
BASELINES = """
import json, sys
import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.cluster import KMeans
from transformers import AutoTokenizer

labels, encoder, model, levels, size = json.load(sys.stdin)
embeddings = SentenceTransformer(encoder).encode(labels, batch_size=64, normalize_embeddings=True)
found = {"tokens": np.mean(list(map(len, AutoTokenizer.from_pretrained(model)(labels)["input_ids"])))}
for name in ("residual k-means", "random codes"):
    rest, codes = embeddings - embeddings.mean(0), []
    for level in range(levels):
        if name == "random codes":
            codes.append(np.random.default_rng(level).integers(size, size=len(rest)))
        else:
            codes.append(KMeans(size, random_state=level).fit_predict(rest))
        rest -= np.array([rest[codes[-1] == code].mean(0) for code in range(size)])[codes[-1]]
    found[name] = [float(rest.var(0).sum() / embeddings.var(0).sum()), np.array(codes).T.tolist()]
print(json.dumps(found))
"""


def by_author(items):
    books = defaultdict(list)
    for index, item in enumerate(items):
        books[item.texts[1].partition(",")[0]].append(index)
    return [indexes for indexes in books.values() if len(indexes) > 1]


def compare_codes(catalogue, folder):
    items, size = catalogue.items, catalogue.fit.codebook_size
    question = [
        [item.label for item in items],
        catalogue.fit.encoder,
        str(fetch(SMALL_MODEL, with_weights=False)),
        LEVELS,
        size,
    ]
    run = subprocess.run(
        [training_python(print), "-c", BASELINES], input=json.dumps(question), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    others, lengths = json.loads(run.stdout), [item.code.count("<") for item in items]
    print(
        f"tokens an item: {np.mean(lengths):.2f}, at most {max(lengths)}; title and authors {others.pop('tokens'):.1f}"
    )
    ours = [[int(part[2:]) for part in item.code[1:-1].split("><")[:LEVELS]] for item in items]
    rows = {"RQ-VAE": (json.loads((folder / "result.json").read_text())["reconstruction_error"], ours), **others}
    print("| codes | in use | reconstruction error | author's other books under the first code |\n|---|---|---|---|")
    for name, (error, codes) in rows.items():
        use = ", ".join(f"{len(set(level)) / size:.0%}" for level in zip(*codes, strict=True))
        together = [
            np.mean([codes[a][0] == codes[b][0] for b in books if b != a]) for books in by_author(items) for a in books
        ]
        print(f"| {name} | {use} | {error:.3f} | {np.mean(together):.1%} |", flush=True)


def compare_students(items, folder):
    """The task is whether a book is part of a series, as half of these are. Its title says so, by a number."""
    rng, rows = random.Random(0), []
    for is_part in (True, False):
        books = rng.sample([item for item in items if ("#" in item.texts[0]) == is_part], EXAMPLES // 2)
        rows += [(" by ".join(book.texts), json.dumps({"series": is_part})) for book in books]
    requests, answers = write_lesson(folder, rows, [{"role": "system", "content": "In a series?"}])
    common = ("--student", SMALL_MODEL, "--requests", requests, "--answers", answers, "--held-out=0.25", "--epochs=1")
    for name, flags in {"titles": (), "codes": ("--semantic-ids", folder / "ids")}.items():
        run = trimtab(
            "distill", *common, "--learning-rate=1e-3", *flags, "--out", folder / name, "--json", timeout_s=3600
        )
        assert run.returncode == 0, run.stderr
        student = json.loads(run.stdout)["models"]["student"]
        print(f"{name}: {student['agreement']:.0%} right, {student['input_tokens']:.1f} prompt tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--student", action="store_true")
    options = parser.parse_args()
    if not has_catalogue(ids := options.folder / "ids"):
        began_s, flags = time.monotonic(), ("--id=id", "--text=title", "--text=authors", "--out", ids)
        fit = trimtab("semantic-ids", "fit", options.books, *flags, timeout_s=3600)
        assert fit.returncode == 0, fit.stderr
        print(f"real; {fit.stdout.strip()}\nembedding and fit took {time.monotonic() - began_s:.0f} s", flush=True)
    if options.student:
        compare_students(Catalogue.load(ids).items, options.folder)
    else:
        compare_codes(Catalogue.load(ids), ids)
