"""Where the project's files live, and how they are written and hashed."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from jouleroute.errors import JouleRouteError

PACKAGE = Path(__file__).parent
# A wheel carries notebooks/, report/ and data/ inside the package; a checkout has them on top.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
_WORK = ".replacing"  # holds `old`, `new`, and `current`, which links to one of them


def cache_folder() -> Path:
    if chosen := os.environ.get("JOULEROUTE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jouleroute"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` in the error of a failed write that names no file, as a full disk's does not."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"{error}: '{path}'") from error
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once the block has finished.

    A file that is replaced keeps its permissions. The scratch file of a `private` one has a name
    that shows, and always the same, so that a kill leaves no hidden copy of a user's rows.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    name = f"{path.name}.unfinished" if private else f".{uuid.uuid4().hex[:8]}.{path.name}"
    scratch = path.with_name(name)
    try:
        with naming(path):
            if path.is_file():
                scratch.touch(0o600)
            yield scratch
        keep_permissions(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def keep_permissions(old: Path, new: Path) -> None:
    """Give a file the mode, the owner and the group of the one that it will replace, if any."""
    with suppress(OSError):  # there is none, or only root may give a file away
        shutil.copymode(old, new)
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)


@contextmanager
def replacing(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield an empty folder and an empty list: the files to put into `folder`, and those to remove.

    Once the block has finished, all of that happens in one step. However the process ends, any
    program finds all of the old files in `folder`, or all of the new. Its other files stay.
    """
    work, lock, is_new = folder / _WORK, folder / f"{_WORK}.lock", not folder.exists()
    removed: list[str] = []
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        try:
            finish_replacing(folder)
            (work / "new").mkdir(parents=True)
            with naming(folder):
                yield work / "new", removed
            _switch(folder, sorted({*files_in(work / "new"), *removed}))
        finally:
            finish_replacing(folder)
            lock.unlink()
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _switch(folder: Path, names: list[str]) -> None:
    """Turn each file into a link through `current`, so that one rename switches them all.

    Renaming the folder itself would be simpler, but it may be a mount point or someone's current
    directory, and it holds files that are not ours.
    """
    work = folder.resolve() / _WORK
    for name in names:
        if not (folder / name).parent.resolve().is_relative_to(work.parent):
            raise JouleRouteError(f"{folder / name} lies behind a link that leads out of {folder}.")
    try:
        (work / "current").symlink_to("old")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        # This file system has no links, so the files are renamed one by one, the JSON last.
        for name in sorted(names, key=lambda name: name.endswith(".json")):
            _move_or_remove(work / "new" / name, folder / name)
        return
    for name in names:
        if (folder / name).exists():
            keep_permissions(folder / name, work / "new" / name)
            link_or_copy(folder / name, work / "old" / name)
    for name in names:
        _point(folder / name, work / "current" / name, work)
    _point(work / "current", work / "new", work)


def _point(link: Path, target: Path, work: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    (work / "link").symlink_to(os.path.relpath(target, link.parent.resolve()))
    (work / "link").replace(link)


def finish_replacing(folder: Path) -> None:
    """Turn the links that a switch left back into the files that they show. It takes no space."""
    if (work := folder / _WORK).exists():
        for name in {*files_in(work / "old"), *files_in(work / "new")}:
            if is_switching(folder / name):
                _move_or_remove(work / "current" / name, folder / name)
        shutil.rmtree(work)


def is_switching(path: Path) -> bool:
    """Whether this is one of the links that `replacing` makes for a moment."""
    return path.is_symlink() and _WORK in path.readlink().parts


def _move_or_remove(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    else:
        target.unlink(missing_ok=True)
        with suppress(OSError):  # it stops at the first folder that is not empty
            os.removedirs(target.parent)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, which takes no space where the file system has hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        copy_file(source, target)


def copy_file(source: Path, target: Path) -> None:
    with atomically(target) as scratch:
        shutil.copyfile(source, scratch)


def files_in(folder: Path) -> list[str]:
    """Every file below `folder`, as a path from it."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def write_file(path: Path, content: str | bytes) -> None:
    with atomically(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    # NumPy scalars and arrays both have tolist().
    write_file(path, json.dumps(content, indent=indent, default=lambda v: v.tolist()) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise JouleRouteError(f"{path} is missing.") from None
    except ValueError as error:
        raise JouleRouteError(f"{path} is damaged: {error}") from None


def require_format(content: Any, newest: int, path: Path) -> None:
    """Refuse a stored file whose `format` is absent or newer than this release can read."""
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise JouleRouteError(f"{path} has no format version, so JouleRoute did not write it.")
    if found > newest:
        raise JouleRouteError(
            f"{path} has format {found}, and this release reads up to {newest}. Upgrade JouleRoute."
        )


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(content: Any) -> str:
    """SHA-256 of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
