"""The worker changes private parts of these packages. With other versions it could answer wrongly, and in silence."""

from importlib.metadata import distributions

from .toolkit import Unfit

TESTED = {
    "ai-dynamo": "1.6.1",
    "ai-dynamo-runtime": "1.6.1",
    "vllm": "0.31.0",
    "nixl": "1.4.1",
    "lmcache": "0.5.7rc2",
}


def check_versions() -> str:
    differences = []
    for name, tested in TESTED.items():
        found = next((distribution.version for distribution in distributions(name=name)), "missing")
        if found.partition("+")[0] != tested:  # an image's own build carries a mark, such as +cu130
            differences.append(f"{name} is {found}, not {tested}")
    if differences:
        raise Unfit(f"{'; '.join(differences)}. Build the image or environment from this version of trimtab")
    return ", ".join(f"{name} {version}" for name, version in TESTED.items())
