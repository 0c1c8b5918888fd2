"""The demo, from a wheel that plain pip has installed outside the checkout."""

import json
import subprocess
import sys

from uv import find_uv_bin


def test_both_pools_grow_and_shrink_and_no_request_fails(tmp_path):
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run(
        [tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl")], check=True
    )

    run = subprocess.run([tmp_path / "env/bin/trimtab", "demo"], cwd=tmp_path, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert "timing is simulated" in run.stdout
    result = json.loads((tmp_path / "trimtab-demo/result.json").read_text())
    assert (result["format"], result["engine"], result["failed"], result["timeline"][0]["time_s"]) == (1, "mock", 0, 0)
    assert result["requests"] > 300
    for role in ("prefill", "decode"):
        sizes = [change["desired"][role] for change in result["timeline"]]
        assert sizes[0] < max(sizes) > sizes[-1], run.stderr
