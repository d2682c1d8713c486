"""Atomic writes, and checks of their destination."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from fidnet_runtime.core.errors import InputError


def check_destination(path: Path, *sources: Path, overwrite: bool = True) -> None:
    """Raise InputError if `path` is not writable, or would replace one of `sources`."""
    if not path.parent.is_dir():
        raise InputError(f"the directory {path.parent} does not exist; create it first")
    if path.is_dir() and not (path.suffix.lower() == ".zarr" and is_store(path)):
        raise InputError(f"{path} is a directory; name a file")
    for source in sources:
        if source.resolve() in path.resolve().parents or path.resolve() in source.resolve().parents:
            raise InputError(f"one of {path} and {source} lies inside the other; write elsewhere")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"the directory {path.parent} is read-only; write somewhere else")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise InputError(f"{path} is also an input; name another file for the result")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; add `overwrite=True` to replace it")


def check_free_space(directory: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(directory).free):
        raise InputError(
            f"the cube needs {size / 1e9:,.1f} GB, but {directory} has {free / 1e9:,.1f} GB free; "
            "free some space, or write somewhere else"
        )


def is_store(path: Path) -> bool:
    """Return whether `path` is a Zarr store, the only kind of directory that counts as a file."""
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def list_files(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _hash_name(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]


def remove_partial_files(directory: Path, target: Path | None = None) -> None:
    """Remove the temporary files of killed writers: of one target, or all if none is in use."""
    prefix = _hash_name(target) if target else ""
    for temporary_path in directory.glob(f".{prefix}{'[0-9a-f]' * (32 - len(prefix))}.partial*"):
        _remove(temporary_path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    with write_all_atomically([path]) as [temporary_path]:
        yield temporary_path


@contextmanager
def write_all_atomically(
    paths: Sequence[Path], sidecars: Sequence[str] = ()
) -> Iterator[list[Path]]:
    """Write a group of files atomically. If the last exists, all are complete and consistent.

    `sidecars` are suffixes of files that a library may write beside the first. They move with it,
    and those of an earlier file are removed, since they would override the new file's metadata.
    """
    prefix = _hash_name(paths[0])
    temporary_paths = [path.with_name(f".{prefix}{secrets.token_hex(8)}.partial") for path in paths]
    sidecar_pairs = [
        (Path(f"{temporary_paths[0]}{suffix}"), Path(f"{paths[0]}{suffix}")) for suffix in sidecars
    ]
    backup_path = temporary_paths[0].with_suffix(".partial.earlier")
    try:
        yield temporary_paths
        for file_path in chain(*map(list_files, temporary_paths)):
            with file_path.open("r+b") as file:
                os.fsync(file.fileno())
        if len(paths) > 1:
            paths[-1].unlink(missing_ok=True)
        for new, old in sidecar_pairs:
            if new.exists():
                new.replace(old)
            elif paths[0].exists():
                old.unlink(missing_ok=True)
        # A directory cannot replace another atomically.
        if paths[0].exists() and temporary_paths[0].is_dir():
            paths[0].replace(backup_path)
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            temporary_path.replace(path)
    finally:
        if backup_path.exists() and not paths[0].exists():
            backup_path.replace(paths[0])
        for temporary_path in (*temporary_paths, backup_path, *(new for new, _ in sidecar_pairs)):
            _remove(temporary_path)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Raise InputError if another run holds `path`, whose temporary files it would remove."""
    import filelock

    name = path.with_name(f".{_hash_name(path)}.lock")
    try:
        lock = filelock.FileLock(name).acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"another run is writing {path}; wait for it, or name another") from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file, but filelock then does
                name.unlink()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
