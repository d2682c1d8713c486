"""ENVI's text header. It is edited in place, which keeps comments, case and invalid bytes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fidnet_runtime.core.errors import InputError

_ENTRY = re.compile(r"^[ \t]*([^=;\s][^=\n]*)=(\s*\{[^}]*\}[^\n]*|[^\n]*)\n?", re.MULTILINE)
_COMMENT = re.compile(r"\n[ \t]*;.*")
_MAX_HEADER_BYTES = 16_000_000


def normalize_key(key: str) -> str:
    return " ".join(key.lower().split())


@dataclass(frozen=True)
class Header:
    text: str = "ENVI\n"

    @classmethod
    def read(cls, path: Path) -> "Header":
        if path.stat().st_size > _MAX_HEADER_BYTES:
            raise InputError(f"{path.name} is over 16 MB, so it is no ENVI header")
        header = cls(path.read_text("utf-8-sig", "surrogateescape").rstrip("\0\x1a\n") + "\n")
        if re.search(r"^\s*(NROWS|NCOLS)\s", header.text, re.IGNORECASE | re.MULTILINE):
            raise InputError(
                f"{path.name} is an ESRI header, not ENVI's; convert it with gdal_translate"
            )
        if not header.text.lstrip().upper().startswith("ENVI"):
            raise InputError(
                f"{path.name} does not start with ENVI in ASCII or UTF-8; check the header"
            )
        return header

    def write(self, path: Path) -> None:
        path.write_text(self.text, "utf-8", "surrogateescape", newline="\n")

    @cached_property
    def entries(self) -> dict[str, tuple[str, str]]:
        """For each key in lower case: the key as written, and its value."""
        return {
            normalize_key(key): (key.strip(), _COMMENT.sub("", value).strip())
            for key, value in _ENTRY.findall(self.text)
        }

    def get(self, key: str, default: str = "") -> str:
        return self.entries.get(key, ("", ""))[1] or default

    def get_integer(self, key: str, default: str = "") -> int:
        text = self.get(key, default).partition(";")[0].strip("{} \n")
        if not re.fullmatch(r"[0-9]+(\.0*)?", text):
            actual = repr(text[:40]) if text else "missing"
            raise InputError(f"the header's {key!r} is {actual}; set it to a whole number")
        return int(float(text))

    def check_braces(self, lists: tuple[str, ...]) -> None:
        """Raise InputError if an unclosed brace would hide or truncate one of these keys."""
        for key, (_, value) in self.entries.items():
            inside = map(normalize_key, re.findall(r"\n([^=\n]*)=\s*\{", value))
            is_open = key in lists and value.startswith("{") and "}" not in value
            if is_open or any(key in lists or hidden in lists for hidden in inside):
                raise InputError(f"the header's {key!r} has no closing brace; correct it")

    def replace_keys(self, changes: Mapping[str, object]) -> "Header":
        """Replace the values of keys. None removes a key, and new keys come last."""
        lines = {
            normalize_key(key): "" if value is None else _format_line(key, str(value))
            for key, value in changes.items()
        }
        text = _ENTRY.sub(lambda entry: lines.get(normalize_key(entry[1]), entry[0]), self.text)
        return Header(
            text + "".join(line for key, line in lines.items() if key not in self.entries)
        )


def _format_line(key: str, value: str) -> str:
    """Format one entry, so that foreign text cannot end it early or start another."""
    key = re.sub(r"[=;{}\s]+", " ", key).strip() or "unnamed"
    value = " ".join(value.splitlines()).strip()
    is_list = value.startswith("{") and value.endswith("}")
    inside = (value[1:-1] if is_list else value).replace("{", "(").replace("}", ")")
    if not is_list and len(inside) < 1000:
        return f"{key} = {inside}\n"
    # GDAL stops reading at a line of 10,000 characters.
    inside = re.sub(r"(.{200,}?,) (?!;)", "\\1\n ", inside)
    return f"{key} = {{{inside}}}\n"
