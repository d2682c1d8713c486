"""Behaviour that all commands share: one-line errors, and progress notes on stderr."""

import atexit
import gc
import logging
import re
import sys
from pathlib import Path
from typing import Any

import click

from fidnet_runtime.core.errors import FIDNetError

PATH = click.Path(path_type=Path)


class _ShortUsageError(click.ClickException):
    exit_code = click.UsageError.exit_code


def format_arguments_as_flags(message: str) -> str:
    """Rewrite each `name` or `name=value` in `message` that the running command has a flag for."""
    context = click.get_current_context(silent=True)
    parameters = context.command.params if context else []
    options = {option.name: option for option in parameters if isinstance(option, click.Option)}

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if not (option := options.get(name)):
            return match[0]
        flag = (option.secondary_opts if value == "False" else option.opts)[-1]
        return f"{flag} {value}" if value and not option.is_flag else flag

    return re.sub(r"`(\w+)(?:='?(\w+)'?)?`", format_flag, message)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(format_arguments_as_flags(record.getMessage()), err=True)


def _skip_final_collections() -> None:
    """Skip garbage collection at exit, which takes a tenth of a small cube's time.

    PyTorch's extensions would report leaks.
    """
    if "torch" not in sys.modules:
        gc.freeze()


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            message = f"{error.format_message()} See {ctx.command_path} --help."
            raise _ShortUsageError(message) from error

    def invoke(self, ctx: click.Context) -> Any:
        atexit.register(_skip_final_collections)
        for package in ("fidnet", "fidnet_runtime"):
            logger = logging.getLogger(package)
            logger.handlers = [_StderrHandler()]
            logger.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except (FIDNetError, OSError) as error:
            raise click.ClickException(format_arguments_as_flags(str(error))) from error
        except MemoryError as error:
            raise click.ClickException(
                "out of memory; lower --threads or --memory-mb, or raise the process's limit"
            ) from error
