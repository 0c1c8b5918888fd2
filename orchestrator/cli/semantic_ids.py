"""`trimtab semantic-ids`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli.options import Json, TrainingPython
from orchestrator.errors import InputError, TrimtabError

app = typer.Typer(help="Short codes that stand for items in prompts.", no_args_is_help=True, rich_markup_mode=None)
Items = Annotated[Path, Argument(metavar="ITEMS", help="CSV with a header, or JSON lines.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that `fit` wrote.")]
Embeddings = Annotated[Path | None, Option(metavar="FILE", help="An .npy file with a row for each item, in order.")]
Text = Annotated[str | None, Argument(metavar="[TEXT]", help="Standard input if absent.")]
_USUAL_CODEBOOK, _ITEMS_A_CODE = 256, 8


@app.callback()
def _pass_text_unharmed() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")


@app.command()
def fit(
    items_file: Items,
    id_column: Annotated[str, Option("--id", metavar="COLUMN", help="What names an item.")],
    out: Annotated[Path, Option(metavar="DIR", help="For ids.csv and the quantizer.")],
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="To embed. Repeat it; the first is the title.")
    ] = None,
    embeddings: Embeddings = None,
    encoder: Annotated[
        str, Option(metavar="MODEL", help="A sentence encoder's hub id or folder.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    codebook_size: Annotated[
        int | None, Option(min=2, max=8192, help="Codes on each level. 256, or fewer for few items.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Of 1,024 items. If absent, 1,000 or five passes.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    training_python: TrainingPython = None,
    as_json: Json = False,
) -> None:
    """Fit an RQ-VAE to items, and give each a code."""
    from orchestrator.cli.terminal import print_json, results, say
    from orchestrator.cli.training import code_items, located_encoder
    from orchestrator.distill.catalogue import Catalogue, Fit, has_catalogue, writing
    from orchestrator.distill.items import read_embeddings, read_items
    from orchestrator.report.result import FORMAT, write_result

    if not (text or embeddings):
        raise InputError("Give --text for the columns to embed, or --embeddings")
    items = read_items(items_file, id_column, text or (), needs_text=not embeddings)
    size = codebook_size or max(min(_USUAL_CODEBOOK, len(items) // _ITEMS_A_CODE), 2)
    if len(items) < size:
        raise InputError(f"{items_file}: {len(items):,} items cannot fill a codebook of {size:,}")
    given = read_embeddings(embeddings, len(items)) if embeddings else None
    say(f"Read {len(items):,} items from {items_file}; the first is {items[0].label!r:.100}")
    with writing(out):
        if has_catalogue(out):
            raise InputError(
                f"--out: a new fit would change the codes in {out}; choose another folder, or use `encode`"
            )
        catalogue = Catalogue(
            out, Fit(id_column, text or [], size, *(() if embeddings else located_encoder(encoder))), []
        )
        figures = code_items(catalogue, items, given, training_python, steps or max(1000, len(items) // 200), seed)
        write_result(result := {"format": FORMAT, **figures}, out)
    if as_json:
        print_json(result)
        return
    use = ", ".join(f"{share:.0%}" for share in figures["codebook_use"])
    results.print(
        f"{len(items):,} codes are in {out / 'ids.csv'}, and {figures['collisions']:,} of them need a fourth token. "
        f"In use of each codebook: {use}. {figures['reconstruction_error']:.0%} of the variance is lost.",
        soft_wrap=True,
    )


@app.command()
def encode(
    folder: Folder, items_file: Items, embeddings: Embeddings = None, training_python: TrainingPython = None
) -> None:
    """Give new items codes, add them to DIR, and print the code of each item. Known ids keep theirs."""
    from orchestrator.cli.terminal import say
    from orchestrator.cli.training import code_items
    from orchestrator.distill.catalogue import Catalogue, as_csv, writing
    from orchestrator.distill.items import read_embeddings, read_items

    settings = Catalogue.load(folder).fit
    if bool(embeddings) == bool(settings.encoder):
        raise InputError(
            f"--embeddings: {folder} was fitted {'without' if embeddings else 'to'} them; do the same here"
        )
    items = read_items(items_file, settings.id_column, settings.text_columns, needs_text=not embeddings)
    given = read_embeddings(embeddings, len(items)) if embeddings else None
    with writing(folder):
        catalogue = Catalogue.load(folder)
        known = {item.id: item for item in catalogue.items}
        if new := [index for index, item in enumerate(items) if item.id not in known]:
            code_items(
                catalogue, [items[index] for index in new], None if given is None else given[new], training_python
            )
    say(f"{len(new):,} items are new, and {len(items) - len(new):,} keep their codes")
    print(as_csv(known.get(item.id, item) for item in items), end="")


@app.command()
def rewrite(
    folder: Folder,
    text: Text = None,
    requests: Annotated[Path | None, Option(metavar="FILE", help="Instead, the users' messages of a batch.")] = None,
) -> None:
    """Print a text with codes in place of the items that it names."""
    import hashlib

    import msgspec

    from orchestrator.batch.rows import read_rows
    from orchestrator.cli.terminal import say
    from orchestrator.distill.catalogue import Catalogue
    from orchestrator.distill.examples import messages_of
    from orchestrator.distill.rewriting import Rewriter, coded

    rewriter = Rewriter(Catalogue.load(folder).items)
    if requests:
        for number, row in read_rows(requests, hashlib.sha256()):
            row.body["messages"] = coded(messages_of(row.body.get("messages"), f"{requests}:{number}"), rewriter)
            print(msgspec.json.encode(row).decode())
    else:
        sys.stdout.writelines(map(rewriter.encoded, sys.stdin if text is None else [f"{text}\n"]))
    say(f"{len(rewriter.replaced):,} different items were replaced")


@app.command()
def decode(folder: Folder, text: Text = None) -> None:
    """Print a text with the items' titles in place of their codes."""
    from orchestrator.distill.catalogue import Catalogue
    from orchestrator.distill.rewriting import Decoder

    decoder = Decoder(Catalogue.load(folder).items)
    sys.stdout.writelines(map(decoder.decoded, sys.stdin if text is None else [f"{text}\n"]))
    if decoder.unknown:
        raise TrimtabError(
            f"{len(decoder.unknown):,} codes are no item's and stay as they are, such as {min(decoder.unknown)}"
        )
