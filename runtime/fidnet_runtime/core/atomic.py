"""Atomic writes, and checks of their destination."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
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


class PendingOutputs(AbstractContextManager["PendingOutputs"]):
    """Outputs that are written under temporary names, and all renamed if the block succeeds."""

    def __init__(self) -> None:
        self._groups: list[tuple[Sequence[Path], list[Path], Sequence[str]]] = []

    @contextmanager
    def stage(self, paths: Sequence[Path], sidecars: Sequence[str] = ()) -> Iterator[list[Path]]:
        """Yield the temporary paths of one output. If its last file exists, all are consistent.

        `sidecars` are suffixes of files that a library may write beside the first. They move with
        it, and those of an earlier file are removed, since they would override its metadata.
        """
        prefix = _hash_name(paths[0])
        temporary_paths = [
            path.with_name(f".{prefix}{secrets.token_hex(8)}.partial") for path in paths
        ]
        try:
            yield temporary_paths
            for file_path in chain(*map(list_files, temporary_paths)):
                with file_path.open("r+b") as file:
                    os.fsync(file.fileno())
            self._groups.append((paths, temporary_paths, sidecars))
        except BaseException:
            _remove_temporary_files(temporary_paths)
            raise

    def __exit__(self, error_type: object, *details: object) -> None:
        try:
            if error_type is None:
                try:
                    self._rename_groups()
                except (KeyboardInterrupt, SystemExit):  # a signal must not split the outputs
                    self._rename_groups()
                    raise
        finally:
            for _, temporary_paths, _ in self._groups:
                _remove_temporary_files(temporary_paths)

    def _rename_groups(self) -> None:
        """Rename whatever is still temporary. The output that was staged first appears last."""
        for paths, temporary_paths, sidecars in reversed(self._groups):
            if temporary_paths[0].exists():
                if len(paths) > 1:
                    paths[-1].unlink(missing_ok=True)
                for suffix in sidecars:
                    new, old = Path(f"{temporary_paths[0]}{suffix}"), Path(f"{paths[0]}{suffix}")
                    if new.exists():
                        shutil.copyfile(new, old)
                    elif paths[0].exists():
                        old.unlink(missing_ok=True)
            for temporary_path, path in zip(temporary_paths, paths, strict=True):
                if temporary_path.exists():
                    _replace(temporary_path, path)


def _replace(temporary_path: Path, path: Path) -> None:
    backup_path = Path(f"{temporary_path}.earlier")
    try:
        if path.exists() and temporary_path.is_dir():  # it cannot replace another atomically
            path.replace(backup_path)
        temporary_path.replace(path)
    finally:
        if backup_path.exists() and not path.exists():
            backup_path.replace(path)


def _remove_temporary_files(temporary_paths: list[Path]) -> None:
    for path in temporary_paths:
        for file_path in path.parent.glob(f"{path.name}*"):
            _remove(file_path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    with PendingOutputs() as outputs, outputs.stage([path]) as [temporary_path]:
        yield temporary_path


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
