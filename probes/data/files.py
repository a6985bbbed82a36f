"""Fetches the bytes of a data file from a path, a URL or an hf:// address."""

import gzip
import hashlib
import io
import re
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from probegate.probes.errors import StudyError

MAX_BYTES = 1 << 30
_REMOTE = re.compile(r"(https?|hf)://")


@dataclass(frozen=True)
class DataFile:
    name: str  # as the study wrote it, less anything that could be a credential
    format: str
    sha256: str
    content: bytes

    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = self.content.count(b"\n", 0, error.start) + 1
            raise StudyError(f"{self.name}, line {line}: not UTF-8; save it as UTF-8") from error


def public_name(address: str) -> str:
    if not _REMOTE.match(address):
        return address
    return re.sub(r"(?<=://)[^/]*@", "", address.partition("?")[0], count=1)


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def fetch(address: str, folder: Path) -> DataFile:
    name = public_name(address)
    try:
        with _open(address, folder) as stream:
            stored = _read_within_limit(stream, name)
        content = stored
        if name.lower().endswith(".gz"):
            content = _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(stored)), name)
    except StudyError:
        raise
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StudyError(f"cannot read {name}: {cause}") from error
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    return DataFile(name, suffix.lstrip("."), hashlib.sha256(stored).hexdigest(), content)


def _open(address: str, folder: Path) -> IO[bytes]:
    if not _REMOTE.match(address):
        return (folder / Path(address).expanduser()).open("rb")
    import fsspec  # slow to import, and most studies are local

    try:
        options = {} if address.startswith("hf:") else {"client_kwargs": {"trust_env": True}}
        filesystem, path = fsspec.url_to_fs(address, **options)
        stream: IO[bytes] = filesystem.open(path, "rb", block_size=0)
    except Exception as error:  # each protocol's client has its own exception types
        # Their messages repeat the address, credentials included.
        raise StudyError(
            f"cannot download {public_name(address)} ({type(error).__name__}). Check the address "
            "and the network, and run `hf auth login` for a gated data set."
        ) from None
    return stream


def _read_within_limit(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    content = bytearray()
    while block := stream.read(1 << 20):
        content += block
        if len(content) > MAX_BYTES:
            raise StudyError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return bytes(content)
