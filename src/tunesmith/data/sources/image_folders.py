"""A folder of images with no file of rows: each image is a row, and its subfolder its label."""

from collections.abc import Sequence
from pathlib import Path

from tunesmith import storage
from tunesmith.data.readers.records import Record
from tunesmith.data.sources.objects import Rows


def rows_of(folder: Path, images: Sequence[Path], split: str | None) -> Rows | None:
    """The images of one split as rows, or None if it has none. Splits are folders, as `train/`."""
    names = [image.relative_to(folder) for image in images]
    top = Path(split or "train")
    if split in (None, "train") and not any(name.is_relative_to(top) for name in names):
        top = Path()
    rows = [
        {"file_name": name.as_posix()} | ({} if name.parent == top else {"label": name.parent.name})
        for name in names
        if name.is_relative_to(top)
    ]
    records = [Record(number, row, len(str(row))) for number, row in enumerate(rows, 1)]
    size = sum(record.size for record in records)
    tops = sorted({name.parts[0] for name in names if name.parent.parts}) if top.parts else []
    fingerprint = storage.digest(str(folder.absolute()), rows)
    return Rows(fingerprint, size, lambda: iter(records), splits=tuple(tops)) if rows else None
