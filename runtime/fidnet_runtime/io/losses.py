"""What an input has that its output cannot hold."""

from fidnet_runtime.io.metadata import Grid
from fidnet_runtime.io.source import Target

_CONTAINERS = ("npz", "mat", "hdf5", "zarr")
_MAX_NAMED_COUNT = 6


def list_dropped_metadata(target: Target, format_name: str) -> list[str]:
    """Return descriptions of what the output cannot hold. The writer may append to them."""
    source, metadata = target.source, target.metadata
    dropped = list(source.dropped.always)
    if source.is_copied_to(target.path, format_name):
        return dropped
    if source.dropped.on_conversion:
        dropped.append(_format_names(list(source.dropped.on_conversion)))
    if format_name == "npy":
        fields = {
            "the wavelengths": metadata.wavelengths,
            "the bad-band list": metadata.good_bands,
            "the band names": metadata.band_names,
            "the no-data value": metadata.nodata,
            "the scale factors": metadata.scales,
            "the map grid": None if metadata.grid() == Grid() else metadata.grid,
            "the other metadata": metadata.other or None,
        }
        dropped += [name for name, value in fields.items() if value is not None]
    arrays = [name for name in source.entry.siblings if name not in metadata.read_from]
    if arrays and format_name not in _CONTAINERS:
        dropped.append(f"the other arrays ({_format_names(arrays)})")
    return dropped


def _format_names(names: list[str]) -> str:
    remainder = len(names) - _MAX_NAMED_COUNT
    return ", ".join(names[:_MAX_NAMED_COUNT]) + (f" and {remainder} more" if remainder > 0 else "")
