"""Pins every package of the control plane and of each engine: python -m scripts.constraints [--upgrade]

Without the flag, a pin moves only if a requirement makes it.
"""

import argparse
import re
import subprocess
import textwrap
from pathlib import Path

from uv import find_uv_bin

from orchestrator.backends.local.engine_env import PINS, constraints_of

CONTROL_PLANE, PROJECT = Path("constraints.txt"), Path("pyproject.toml")
ENGINES = ("mock", "cpu", "gpu", "envoy", "training")
# The images' Python and C library. The same pins install on later ones.
_TARGET = ("--python-version=3.11", "--python-platform=x86_64-manylinux_2_36")


def compile_pins(output, *requirements, upgrade):
    # Without a header or annotations, nothing names the index or the machine.
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--no-config", "--no-header", "--no-annotate", *_TARGET]
    output.parent.mkdir(exist_ok=True)
    subprocess.run([*command, *requirements, *["--upgrade"] * upgrade, "--output-file", output], check=True)


def copy_into_project():
    """`uv run` takes constraints from nowhere else."""
    pins = ", ".join(f'"{pin}"' for pin in CONTROL_PLANE.read_text().split())
    lines = textwrap.fill(pins, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    listing = f"constraint-dependencies = [\n{lines},\n]"
    PROJECT.write_text(re.sub(r"constraint-dependencies = \[.*?\]", listing, PROJECT.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="take the newest releases that fit")
    upgrade = parser.parse_args().upgrade
    compile_pins(CONTROL_PLANE, PROJECT, "--all-extras", "--group=dev", upgrade=upgrade)
    copy_into_project()
    for engine in ENGINES:
        requirements = (PINS / f"{engine}.txt", "--overrides", PINS / "overrides.txt")
        compile_pins(constraints_of(engine), *requirements, upgrade=upgrade)
