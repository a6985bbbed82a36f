"""Pre-registration: a claim's definition is locked, and any later change to it is on record."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from probegate.probes.atomic import write_atomically
from probegate.probes.errors import StudyError
from probegate.probes.study.imports import source_hash
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.privacy import absolute_paths, without_paths
from probegate.probes.verdicts import Registration


class LockedClaim(BaseModel):
    locked: str
    definition: dict[str, Any]


class Lock(BaseModel):
    format: Literal[1] = 1
    claims: dict[str, LockedClaim] = {}


def lock_path(study_file: Path) -> Path:
    return study_file.with_suffix(".lock")


def read_lock(file: LoadedStudy) -> Lock:
    if file.path is None or not (path := lock_path(file.path)).exists():
        return Lock()
    try:
        return Lock.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError, ValidationError) as error:
        raise StudyError(f"{path.name} is damaged; restore it from version control") from error


def lock_claims(file: LoadedStudy, path: Path) -> list[str]:
    """Locks the claims that are not locked yet, and returns their names."""
    lock, now = read_lock(file), datetime.now(UTC).isoformat(timespec="seconds")
    new = [name for name in file.study.claims if name not in lock.claims]
    for name in new:
        lock.claims[name] = LockedClaim(locked=now, definition=_definition(file, name))
    if new:
        write_atomically(path, (lock.model_dump_json(indent=1) + "\n").encode())
    return new


def registration_of(file: LoadedStudy, lock: Lock, name: str) -> Registration | None:
    if (entry := lock.claims.get(name)) is None:
        return None
    changes = changes_since(entry.definition, _definition(file, name), file)
    return Registration(locked=entry.locked, changes=changes)


def _definition(file: LoadedStudy, name: str) -> dict[str, Any]:
    """The claim, and all else in the study that could be adjusted to change its verdict."""
    settings = file.settings()
    del settings["marks"]
    if sheet := file.study.labels.corrections:
        path = file.folder / Path(sheet).expanduser()
        settings["labels"]["corrections_hash"] = source_hash(path)[:12] if path.is_file() else None
    return settings | {"claims": {name: settings["claims"][name]}}


def changes_since(stored: dict[str, Any], now: dict[str, Any], file: LoadedStudy) -> list[str]:
    stored, now = without_paths([stored, now], absolute_paths([stored, now]))
    return _differences(_with_new_defaults(stored, now, file.written), now)


def _with_new_defaults(stored: Any, now: Any, written: Any) -> Any:
    """A key that probegate has gained since is no change, unless the study sets it."""
    trio = stored, now, written
    if all(isinstance(each, list) for each in trio) and len(set(map(len, trio))) == 1:
        return list(map(_with_new_defaults, *trio))
    if not (isinstance(stored, dict) and isinstance(now, dict)):
        return stored
    written = written if isinstance(written, dict) else {}
    gained = {key: now[key] for key in now.keys() - stored.keys() - written.keys()}
    return gained | {
        k: _with_new_defaults(v, now.get(k), written.get(k)) for k, v in stored.items()
    }


def _differences(old: Any, new: Any, where: str = "") -> list[str]:
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        parts = [(old.get(key), new.get(key), f"{where}.{key}".lstrip(".")) for key in keys]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = [(*pair, f"{where}[{i}]") for i, pair in enumerate(zip(old, new, strict=True), 1)]
    elif isinstance(old, dict) or isinstance(new, dict):
        return [
            f"{where} was {'added' if old is None else 'removed' if new is None else 'changed'}"
        ]
    else:
        was, now = (json.dumps(value, ensure_ascii=False)[:200] for value in (old, new))
        return [f"{where} was {was} and is now {now}"]
    return [change for part in parts for change in _differences(*part)]
