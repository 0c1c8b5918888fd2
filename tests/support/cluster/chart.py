"""What a spec becomes: the chart's objects, and the controller's."""

import yaml

from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.objects import desired_state
from orchestrator.spec.load import read_document


def chart_objects(plane, spec, release="r", chart="helm/trimtab"):
    run = plane.helm("template", release, chart, "-f", spec)
    assert run.returncode == 0, run.stderr
    return [body for body in yaml.safe_load_all(run.stdout) if body]


def all_objects(plane, spec, release="r"):
    made = desired_state(read_document(spec), Release(release, "default")).objects()
    return [*chart_objects(plane, spec, release), *made]


def templates(objects):
    pods = [body for body in objects if body["kind"] in ("Deployment", "StatefulSet", "Pod")]
    return {
        body["metadata"]["name"].split("-")[-2 if "-m-" in body["metadata"]["name"] else -1]: body["spec"].get(
            "template", body
        )
        for body in pods
    }
