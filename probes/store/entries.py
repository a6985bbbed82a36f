"""The files of the cache, safe under parallel runs and sudden death.

An entry is an .npz archive without pickles, followed by its checksum. It appears by an atomic
rename, and a damaged one counts as absent.
"""

import errno
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from probegate.probes.arrays import Arrays
from probegate.probes.atomic import write_atomically
from probegate.probes.errors import StudyError

Kind = Literal[
    "activations",
    "audits",
    "completions",
    "downloads",
    "figures",
    "file-hashes",
    "judgements",
    "measurements",
    "steering",
    "tokenizers",
    "tokens",
]
RUNS = "running"  # holds a lock, and a scratch folder, for each run that uses the cache
RUN_PREFIX = "probegate-"
LOCK_SUFFIX = ".probegate-lock"
_CHECKSUM_BYTES, _END_RECORD_BYTES = 4, 22


class ReadOnly(StudyError):
    """The cache cannot be written, which only matters if it lacks something."""


def cache_root(chosen: Path | None) -> Path:
    return (chosen or user_cache_path("probegate")).expanduser().absolute()


def packed(arrays: Arrays) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            # A ZipInfo of one's own carries no time stamp, so equal arrays give equal bytes.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    content.write(_checksum(content.getvalue()))
    return content.getvalue()


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_CHECKSUM_BYTES)  # from 1, or zeros would pass


def is_intact(file: Path) -> bool:
    try:
        content = memoryview(file.read_bytes())
    except OSError:
        return False
    return _checksum(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]


def read(file: Path, names: list[str] | None = None) -> Arrays:
    with np.load(file) as stored:
        return {name: stored[name] for name in names or stored}


def is_entry(file: Path) -> bool:
    """Whether probegate wrote it: no other archive has just four bytes after its last record."""
    if not file.is_file() or file.is_symlink() or file.stat().st_size < _END_RECORD_BYTES + 4:
        return False
    with file.open("rb") as stream:
        stream.seek(-_END_RECORD_BYTES - _CHECKSUM_BYTES, os.SEEK_END)
        record = stream.read(_END_RECORD_BYTES)
    return record.startswith(b"PK\5\6") and record.endswith(b"\0\0")


def write(file: Path, content: bytes) -> None:
    with _explaining(file):
        write_atomically(file, content)


def mark_as_used(entry: Path) -> None:
    with suppress(OSError):  # it does not exist yet, or is another user's
        os.utime(entry)


def acquire(path: Path) -> FileLock | None:
    """The system frees the lock if the process dies. A read-only cache has, and needs, none."""
    with suppress(ReadOnly), _explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(LOCK_SUFFIX), thread_local=False)
        lock.acquire()
        return lock
    return None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = acquire(path)
    try:
        yield
    finally:
        if lock is not None:
            lock.release()


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            raise ReadOnly(
                f"the cache at {path.parent} is read-only, and lacks results that this run needs. "
                "Copy it to a folder that can be written, and name that with --probe-cache."
            ) from error
        raise StudyError(
            f"cannot write to the cache at {path.parent}: {error.strerror}. Free some space with "
            "`probegate cache --prune`, or choose another folder with --probe-cache; finished work "
            "is kept."
        ) from error
