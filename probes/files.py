"""Fetches the bytes of a data file from a path, a URL or an hf:// address."""

import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from probegate.probes import limits
from probegate.probes.errors import StudyError, is_network_failure

_UNDECODED = re.compile("[\udc80-\udcff]")
_REMOTE = re.compile(r"\s*[A-Za-z][\w+.-]+://")


class Unreachable(StudyError):
    """A download failed for lack of a network."""


@dataclass(frozen=True)
class DataFile:
    name: str  # as the study wrote it, less anything that could be a credential
    format: str
    sha256: str
    content: bytes
    records: str | None = None  # the part of a JSON document that holds the rows

    def lines(self) -> Iterator[str]:
        """Not str.splitlines, which also breaks at characters that may stand inside a prompt."""
        text = io.TextIOWrapper(io.BytesIO(self.content), "utf-8-sig", "surrogateescape")
        for number, line in enumerate(text, start=1):
            if _UNDECODED.search(line):
                raise StudyError(f"{self.name}, line {number}: not UTF-8; save it as UTF-8")
            yield line


def public_name(address: str) -> str:
    if not _REMOTE.match(address):
        return address
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", address)[0], count=1)


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def download(address: str) -> bytes:
    import fsspec  # slow to import, and most studies are local
    from aiohttp import ClientTimeout

    name = public_name(address)
    if not address.startswith(("http://", "https://", "hf://")):
        raise StudyError(f"cannot download {name}: an address begins with https:// or hf://")
    client = {"trust_env": True, "timeout": ClientTimeout(sock_connect=15, sock_read=60)}
    try:
        options = {} if address.startswith("hf:") else {"client_kwargs": client}
        filesystem, path = fsspec.url_to_fs(address, **options)
        with filesystem.open(path, "rb", block_size=0) as stream:
            require_size(name, getattr(stream, "size", None) or 0, limits.FILE_BYTES)
            return _read_within_limit(stream, name)
    except StudyError:
        raise
    except Exception as error:  # each protocol's client has its own exception types
        # Their messages repeat the address, credentials included, so none is passed on.
        if is_network_failure(error):
            raise Unreachable(
                f"cannot download {name}: no connection. Check the network."
            ) from None
        raise StudyError(
            f"cannot download {name} ({type(error).__name__}). Check the address, and run "
            "`hf auth login` for a gated data set."
        ) from None


def fetch(
    address: str,
    folder: Path,
    download: Callable[[str], bytes] = download,
    records: str | None = None,
) -> DataFile:
    name, path = public_name(address), folder / Path(address).expanduser()
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix.lstrip(".")
    try:
        if _REMOTE.match(address):
            stored = download(address)
        else:
            files = [path]
            if path.is_dir():
                files, suffix, records = _shards(path / (records or ""), name), "arrow", None
            require_size(name, sum(file.stat().st_size for file in files), limits.FILE_BYTES)
            stored = b"".join(_read_file(file, name) for file in files)
        content = stored
        if name.lower().endswith(".gz"):
            content = _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(stored)), name)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StudyError(f"cannot read {name}: {cause}") from error
    if records is not None and suffix != "json":
        raise StudyError(f"{name}: records names a part of a JSON file or of a datasets folder")
    return DataFile(name, suffix, hashlib.sha256(stored).hexdigest(), content, records)


def _shards(folder: Path, name: str) -> list[Path]:
    """Of a folder that `datasets` saved. Other Arrow files there are its cache, and no rows."""
    if files := sorted(folder.glob("data-*-of-*.arrow")):
        if len(files) != int(files[0].stem.rpartition("-")[2]):
            raise StudyError(f"{name}: its Arrow shards are incomplete, or from two saves")
        return files
    if splits := sorted(file.parent.name for file in folder.glob("*/state.json")):
        raise StudyError(
            f'{name} holds the splits {splits}. Name one, as in records = "{splits[0]}".'
        )
    raise StudyError(
        f"{name}: no file, and no data set that save_to_disk wrote, is at {folder.name}"
    )


def _read_file(path: Path, name: str) -> bytes:
    with path.open("rb") as stream:
        return _read_within_limit(stream, name)


def _read_within_limit(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    content = io.BytesIO()
    while block := stream.read(1 << 20):
        content.write(block)
        require_size(name, content.tell(), limits.FILE_BYTES)
    return content.getvalue()


def require_size(name: str, size: int, limit: int, advice: str = "save a sample of it") -> None:
    if size > limit:
        raise StudyError(f"{name} is larger than the limit of {limit >> 20:,} MiB; {advice}")
