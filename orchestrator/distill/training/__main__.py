"""python -m trimtab_training TASK SETTINGS, where the last is a JSON file."""

import importlib
import json
import os
import sys
import threading
from pathlib import Path

from .events import Refusal, tell


def _end_with_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        importlib.import_module(f"{__package__}.{sys.argv[1]}").run(json.loads(Path(sys.argv[2]).read_bytes()))
    except Refusal as refusal:
        tell(refusal=str(refusal))
        sys.exit(2)


if __name__ == "__main__":
    main()
