"""What a TIFF holds beyond the image that GDAL opens: further pages, and private tags."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tifffile

# The private tags that GDAL's GeoTIFF driver reads and writes.
_KEPT_TAGS = {33432, 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50674, 50844}
_FIRST_PRIVATE_TAG, _XMP = 32768, 700


@dataclass(frozen=True)
class Pages:
    """Where the cube's pages start in the file, and what is not part of the cube.

    `mask_offset` is that of the full-resolution mask, if there is one.
    """

    offsets: list[int]
    mask_offset: int | None
    is_first_page_only: bool
    dropped: tuple[str, ...]


def find_pages(path: Path) -> Pages:
    """Return the largest page, or the largest set of like pages with one band each."""
    with tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        masks = (page.offset for page in pages if page.is_mask and not page.is_reduced)
        mask_offset = next(masks, None)
        pages = [page for page in pages if not (page.is_mask or page.is_reduced)] or pages
        cubes = defaultdict(list)
        for page in pages:
            key = (page.shape, page.dtype) if page.samplesperpixel == 1 else page.index
            cubes[key].append(page)
        cube = max(cubes.values(), key=lambda group: group[0].size * len(group))
        tags = {tag.code for tag in cube[0].tags.values()} - _KEPT_TAGS
    dropped = [
        f"TIFF tag {tag}" for tag in sorted(tags) if tag >= _FIRST_PRIVATE_TAG or tag == _XMP
    ]
    if others := len(pages) - len(cube):
        dropped.append(f"{others} of the TIFF's {len(pages)} pages")
    is_first_page_only = len(cube) == 1 and cube[0].index == 0
    return Pages([page.offset for page in cube], mask_offset, is_first_page_only, tuple(dropped))
