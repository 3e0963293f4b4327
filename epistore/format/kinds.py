"""Which kind of column holds a field. No other file chooses between the kinds."""

from pathlib import Path

from epistore.core.fields import Field
from epistore.format.array_file import ArrayFile
from epistore.format.array_writer import ArrayWriter
from epistore.format.cells import CellsColumn, CellsWriter
from epistore.format.codecs import RAW, VIDEO, Codec
from epistore.format.column import Column, ColumnWriter
from epistore.format.frames import FramesColumn
from epistore.format.raw import RawColumn
from epistore.format.video import VideoColumn, VideoWriter
from epistore.io.storage import ReadablePath


def open_column(folder: ReadablePath, field: Field, rows: int) -> Column:
    if field.kind != "array":
        return CellsColumn(folder, field, rows)
    file = ArrayFile(folder, field, rows)
    if file.codec is VIDEO:
        return VideoColumn(file)
    return RawColumn(file) if file.codec is RAW else FramesColumn(file)


def start_column(folder: Path, field: Field, codec: Codec) -> ColumnWriter:
    if field.kind != "array":
        return CellsWriter(folder, field)
    return VideoWriter(folder, field) if codec is VIDEO else ArrayWriter(folder, field, codec)
