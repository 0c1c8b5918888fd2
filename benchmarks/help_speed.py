"""`trimtab --help`, beside a Python that does nothing."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median


def took_s(*command):
    began_s = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began_s


if __name__ == "__main__":
    trimtab = Path(sys.executable).with_name("trimtab")
    pairs = [(took_s(trimtab, "--help"), took_s(sys.executable, "-c", "")) for _ in range(15)]
    ours_s, bare_s = map(median, zip(*pairs, strict=True))
    print(f"real: {ours_s:.2f} s, {ours_s / bare_s:.1f}x a bare Python")
