"""The folder in which `up` keeps a deployment's state and logs from one run to the next."""

import fcntl
import hashlib
import os
import re
from contextlib import ExitStack
from pathlib import Path

from platformdirs import user_state_path

from orchestrator.errors import InputError, TrimtabError

DATABASE = "usage.db"


def own_folder(spec: Path, engines: list[str], port: int, claims: ExitStack) -> Path:
    """It goes by the spec's path and its engines, so that a trial on mock teaches nothing to real pools.

    A second deployment of the same spec, while the first runs, has a folder that goes by its port too.
    """
    name = _file_name(spec.stem[:40], f"{spec.absolute().parent.resolve() / spec.name} {sorted(set(engines))}")
    folder = user_state_path("trimtab") / name
    return folder if _lock(folder, claims) else chosen_folder(folder.with_name(f"{name}-{port}"), claims)


def chosen_folder(folder: Path, claims: ExitStack) -> Path:
    if not _lock(folder, claims):
        raise InputError(f"--logs: another deployment keeps its state in {folder}; name a different folder")
    return folder.absolute()


def _lock(folder: Path, claims: ExitStack) -> bool:
    """Until `claims` is closed, or this process ends."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        claims.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}; name another with --logs") from None
    return True


class FileStateStore:
    """A file for each document."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def locate(self, name: str) -> str:
        return str(self._file(name))

    def _file(self, name: str) -> Path:
        return self._folder / f"{_file_name(name, name)}.json"

    async def read(self, name: str) -> str | None:
        try:
            return self._file(name).read_text(errors="replace")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise TrimtabError(f"{error.filename}: {error.strerror}") from None

    async def write(self, name: str, text: str) -> None:
        draft = self._file(name).with_suffix(".draft")
        try:
            with draft.open("w") as file:
                print(text, end="", file=file, flush=True)
                os.fsync(file.fileno())  # or a power cut could leave it empty
            draft.replace(self._file(name))
        except OSError as error:
            raise TrimtabError(f"{self._file(name)}: {error.strerror}") from None

    def clear(self) -> None:
        """The database goes too."""
        for file in (*self._folder.glob(f"*-{'[0-9a-f]' * 8}.json"), *self._folder.glob(f"{DATABASE}*")):
            file.unlink()


def _file_name(label: str, identity: str) -> str:
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]', '-', label)}-{digest}"
