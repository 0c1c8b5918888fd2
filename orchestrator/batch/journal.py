"""The output file, which is also the record of what is done. A row counts once its line is whole."""

import codecs
import fcntl
import io
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from orchestrator.batch.rows import fingerprint
from orchestrator.errors import InputError, TrimtabError

_SYNC_S = 5


class _Written(msgspec.Struct):
    custom_id: str | int


class _Job(msgspec.Struct):
    input: str
    schema: str | None
    format: int = 1


def errors_path(output: Path) -> Path:
    return output.with_name(f"{output.name.removesuffix('.jsonl')}.errors.jsonl")


def job_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")


class Journal:
    def __init__(self, output: io.FileIO, errors: io.FileIO, done: set[int]) -> None:
        self.done_before, self.answered, self.failed = done, len(done), 0
        self._output, self._errors, self._synced_s = output, errors, time.monotonic()
        self._path, self._size = Path(output.name), output.seek(0, os.SEEK_END)
        self._has_restored = False

    def write(self, result: dict[str, Any]) -> None:
        file, line = self._errors if result["error"] else self._output, msgspec.json.encode(result) + b"\n"
        self.check()
        end = file.seek(0, os.SEEK_END)
        try:
            while line:
                line = line[file.write(line) :]
            if time.monotonic() - self._synced_s > _SYNC_S:
                self.sync()
        except OSError as error:
            with suppress(OSError):
                file.truncate(end)
            raise TrimtabError(
                f"Cannot write {file.name}: {error.strerror}. Make room, and run the same command again."
            ) from None
        self._size = self._size if result["error"] else file.tell()
        self.failed += bool(result["error"])
        self.answered += not result["error"]

    def check(self) -> None:
        """Raises if another program has written the output. Rows that only this one still has are put back."""
        ours = os.fstat(self._output.fileno())
        try:
            is_replaced = not os.path.samestat(ours, self._path.stat())
        except FileNotFoundError:
            is_replaced = True
        if is_replaced and not self._has_restored:
            self._has_restored = True
            with suppress(OSError, InputError, msgspec.DecodeError):  # the next run sends what is missing
                _restore(self._output, self._path)
        if is_replaced or ours.st_size != self._size or self._has_restored:
            raise TrimtabError(
                f"Another program changed {self._path} while the job wrote to it. "
                "Close it there, and run the same command again: it sends the rows that the file lacks."
            )

    def sync(self) -> None:
        os.fsync(self._output.fileno())
        self._synced_s = time.monotonic()


@contextmanager
def journal(path: Path, input_digest: str, schema_digest: str | None) -> Iterator[Journal]:
    """Rows that failed in an earlier run are tried again, so the errors file starts empty."""
    with ExitStack() as files:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            output = files.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _claim(path, _Job(input_digest, schema_digest))
            done = _recover(path, output)
            errors = files.enter_context(errors_path(path).open("wb", buffering=0))
        except BlockingIOError:
            raise TrimtabError(f"Another job is writing {path}") from None
        except OSError as error:
            raise TrimtabError(f"Cannot write {error.filename or path}: {error.strerror}") from None
        book = Journal(output, errors, done)
        try:
            yield book
            book.sync()
            book.check()
        finally:
            if not book.failed:
                errors_path(path).unlink(missing_ok=True)


def _claim(path: Path, job: _Job) -> None:
    if not path.stat().st_size:
        with job_path(path).open("wb", buffering=0) as file:
            file.write(msgspec.json.encode(job))
            os.fsync(file.fileno())
        return
    try:
        earlier = msgspec.json.decode(job_path(path).read_bytes(), type=_Job)
    except (FileNotFoundError, msgspec.DecodeError):
        raise InputError(
            f"{path} exists, and {job_path(path).name} does not say from which job; choose another --output"
        ) from None
    if earlier != job:
        what = "input" if earlier.input != job.input else "schema"
        raise InputError(f"The {what} has changed since {path} was begun; restore it, or choose another --output")


def _restore(replaced: io.FileIO, path: Path) -> None:
    with path.open("ab") as output, os.fdopen(os.dup(replaced.fileno()), "rb") as lines:
        there = _recover(path, output)
        lines.seek(0)
        output.writelines(line for line in lines if line.strip() and _mark_of(line) not in there)


def _mark_of(line: bytes) -> int:
    return fingerprint(msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=_Written).custom_id)


def _recover(path: Path, output: IO[bytes]) -> set[int]:
    done, whole_bytes = set[int](), 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):  # a kill cut it short
                break
            try:
                done.update([_mark_of(line)] if line.strip() else ())
            except msgspec.DecodeError:
                raise InputError(
                    f"{path}:{number}: this line is damaged; delete it, and its row is sent again"
                ) from None
            whole_bytes += len(line)
    output.truncate(whole_bytes)
    return done
