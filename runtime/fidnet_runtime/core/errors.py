"""Errors that a user can act on. Each message names the cause and the remedy."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATION_FAILURE = re.compile(
    "bad_alloc|(failed to|cannot|can't) alloc|out of memory", re.IGNORECASE
)


class FIDNetError(Exception):
    """The root of every error that this project raises on purpose."""


class InputError(FIDNetError, ValueError):
    """A cube, a file or a setting cannot be used."""


class ModelError(FIDNetError):
    """A checkpoint or a model file cannot be used."""


class BackendError(FIDNetError):
    """An inference engine is absent or failed."""


class NonFiniteError(BackendError):
    """A network gave NaN or infinity."""


def summarize_error(error: BaseException) -> str:
    """Return a one-line summary of a library's error, for use inside one of ours."""
    # OpenVINO's messages open with the source lines that they passed through.
    lines = (line for line in str(error).splitlines() if not line.startswith("Exception from "))
    return next(filter(None, map(str.strip, lines)), type(error).__name__)


def require_extra(extra: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise FIDNetError(
            f"this needs {', '.join(missing)}, from the {extra} extra; "
            f"run pip install '.[{extra}]' in the FIDNet directory"
        )


@contextmanager
def translate_engine_errors(subject: str, remedy: str) -> Iterator[None]:
    """Raise an engine's failure in the block as a BackendError, or as a MemoryError."""
    try:
        yield
    except FIDNetError:
        raise
    except Exception as error:  # the engines share no narrower class
        raise_if_out_of_memory(error)
        raise BackendError(f"{subject} failed ({summarize_error(error)}); {remedy}") from error


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise MemoryError if that is the cause of `error`. Engines report it in their own classes."""
    if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error)):
        raise MemoryError from error
