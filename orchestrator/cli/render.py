"""`trimtab render`."""

from typing import Annotated

import typer

from orchestrator.cli.options import Json, SpecFile


def render(
    spec: SpecFile,
    release: Annotated[str, typer.Option(help="The Helm release's name.")] = "trimtab",
    namespace: Annotated[str, typer.Option(help="Its namespace.")] = "default",
    as_json: Json = False,
) -> None:
    """Print the Kubernetes objects that the controller would apply."""
    import json

    import yaml

    from orchestrator.backends.kubernetes.names import Release
    from orchestrator.backends.kubernetes.objects import desired_state
    from orchestrator.cli.terminal import print_json, say
    from orchestrator.spec.load import read_document

    desired = desired_state(read_document(spec), Release(release, namespace))
    for remark in desired.remarks:
        say(remark)
    objects = json.loads(json.dumps(desired.objects()))  # without shared parts, which YAML would write as aliases
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(yaml.safe_dump_all(objects, sort_keys=False, width=200), end="")
