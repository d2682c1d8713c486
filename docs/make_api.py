"""Writes api.md from the docstrings of the runtime's public names."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

import fidnet_runtime
from fidnet_runtime.core.arrays import Array

PAGE = Path(__file__).with_name("api.md")
# With the members that users call.
_PUBLIC = {
    "Denoiser": ("__call__", "run", "stream", "description", "close"),
    "Result": ("verdict",),
    "QualityFlag": (),
    "Stream": ("close",),
    "Status": ("backlog",),
    "denoise_file": (),
    "FileResult": ("verdict",),
    "read_cube": (),
    "Cube": ("wavelengths", "bad_bands", "grid"),
    "survey_file": (),
    "Survey": ("flagged_bands",),
    "fit_camera": (),
    "Findings": ("striped_bands", "bands_without_signal", "dead_pixels"),
    "FIDNetError": (),
    "InputError": (),
    "ModelError": (),
    "BackendError": (),
}
_INTRODUCTION = """# Python API

All of these names come from `fidnet_runtime`. `python docs/make_api.py` writes this page from their
docstrings. The keys that `--json` prints are listed under [Denoising](denoising.md#json).
"""


def _format_type(annotation: Any) -> str:
    """Return `annotation` without its modules, and with the names of NumPy's aliases."""
    text = inspect.formatannotation(annotation)
    for name, alias in (("ArrayLike", ArrayLike), ("DTypeLike", DTypeLike), ("ndarray", Array)):
        text = text.replace(inspect.formatannotation(alias), name)
    return re.sub(r"\b(\w+\.)+(?=\w)", "", text)


def _format_signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    lines = [
        f"{key}: {_format_type(parameter.annotation)}"
        + ("" if parameter.default is parameter.empty else f" = {parameter.default!r}")
        for key, parameter in signature.parameters.items()
        if key != "self"
    ]
    keyword_count = sum(item.kind == item.KEYWORD_ONLY for item in signature.parameters.values())
    if keyword_count:
        lines.insert(-keyword_count, "*")
    arguments = "\n" * bool(lines) + "".join(f"    {line},\n" for line in lines)
    result = name if inspect.isclass(function) else _format_type(signature.return_annotation)
    return f"```python\n{name}({arguments}) -> {result}\n```"


def _format_fields(item: Any) -> str:
    """Return the types of the fields that the docstring of a dataclass names."""
    lines = [
        f"{field.name}: {_format_type(field.type)}"
        for field in dataclasses.fields(item)
        if re.search(rf"^    (\w+, )*{field.name}\b", inspect.getdoc(item) or "", re.MULTILINE)
    ]
    return "\n".join(["```python", *lines, "```"])


def _format_docstring(item: Any) -> str:
    """A docstring, with its indented entries as a list."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(item) or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.MULTILINE)


def _iterate_sections() -> Iterator[str]:
    for name, members in _PUBLIC.items():
        item = getattr(fidnet_runtime, name)
        yield f"## {name}"
        if inspect.isfunction(item) or name == "Denoiser":
            yield _format_signature(name, item)
        elif dataclasses.is_dataclass(item):
            yield _format_fields(item)
        yield _format_docstring(item)
        for key in members:
            yield f"### `{name}.{key}`"
            if callable(member := getattr(item, key)):
                yield _format_signature(name.lower() + f".{key}".removesuffix(".__call__"), member)
            elif isinstance(member, property):
                result = member.fget.__annotations__["return"]
                yield f"```python\n{key}: {_format_type(result)}\n```"
            yield _format_docstring(member)


def render_page() -> str:
    return "\n\n".join([_INTRODUCTION.rstrip(), *_iterate_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
