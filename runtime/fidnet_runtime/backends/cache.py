"""The cache of compiled models. They can run code, so only the user may write to it."""

import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from fidnet_runtime.core.atomic import write_atomically
from fidnet_runtime.core.errors import raise_if_out_of_memory, summarize_error

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
_DIGEST_BYTES = 32
_MAX_ENTRY_COUNT = 256
_SHARED_WRITE_BITS = stat.S_IWGRP | stat.S_IWOTH


def _is_private(path: Path) -> bool:
    """Return whether only this user can write to `path`. On Windows the profile is private."""
    metadata = path.lstat()
    if not hasattr(os, "getuid"):
        return True
    return metadata.st_uid == os.getuid() and not metadata.st_mode & _SHARED_WRITE_BITS


def _iterate_directories(category: str) -> Iterator[Path]:
    """Yield the user's cache and then, for a read-only home, one among the temporary files."""
    # Imported here because fidnet-train shares the commands' code, on machines that lack it.
    from platformdirs import user_cache_path

    with suppress(OSError):
        yield from _filter_private(user_cache_path("fidnet") / category)
    with suppress(OSError):
        user = os.getuid() if hasattr(os, "getuid") else "user"
        yield from _filter_private(Path(tempfile.gettempdir(), f"fidnet-{category}-{user}"))


def find_cache_directory(category: str) -> Path | None:
    """Return the directory that new entries go to, or None if none is writable."""
    return next((path for path in _iterate_directories(category) if os.access(path, os.W_OK)), None)


def _filter_private(directory: Path) -> Iterator[Path]:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _is_private(directory):
        yield directory
    else:
        logger.warning("Not using the cache %s, which other users can write to", directory)


def _load_entry(path: Path, load: Callable[[bytes], Loaded]) -> Loaded | None:
    """Return the loaded cache entry, or None if it is missing or corrupt.

    A SHA-256 digest ends each file.
    """
    if not path.is_file():
        return None
    try:
        stored = path.read_bytes()
        content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return load(content)
    except Exception as error:  # the engines share no narrower class
        raise_if_out_of_memory(error)
        logger.info("Replacing %s, which did not load (%s)", path, summarize_error(error))
        return None
    logger.info("Replacing %s, which is damaged", path)
    return None


def load_or_build(
    category: str, identity: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded]
) -> tuple[Loaded, Path | None]:
    """Return the loaded result of `build`, cached if possible, and its cache file if any."""
    name = hashlib.sha256(identity.encode()).hexdigest()
    for directory in _iterate_directories(category):
        if (loaded := _load_entry(directory / name, load)) is not None:
            return loaded, directory / name
        if os.access(directory, os.W_OK):
            return _build_once(directory / name, build, load)
    return load(build()), None


def _build_once(
    path: Path, build: Callable[[], bytes], load: Callable[[bytes], Loaded]
) -> tuple[Loaded, Path | None]:
    from filelock import FileLock

    def get_file_version() -> tuple[int, int] | None:
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None

    initial_version = get_file_version()
    with ExitStack() as exit_stack:
        with suppress(OSError):  # without locks, two builds are still safe
            exit_stack.enter_context(FileLock(path.with_name(".lock")))
        if (
            get_file_version() != initial_version
            and (loaded := _load_entry(path, load)) is not None
        ):
            return loaded, path
        content = build()
        loaded = load(content)
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content + hashlib.sha256(content).digest())
            newest = sorted(path.parent.glob("[!.]*"), key=lambda file: -file.stat().st_mtime)
            for old in newest[_MAX_ENTRY_COUNT:]:
                old.unlink()
        except OSError as error:
            logger.warning("The compiled model could not be cached: %s", error)
            return loaded, None
    return loaded, path
