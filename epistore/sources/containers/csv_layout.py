"""What the first lines of a CSV file say: its delimiter, decimal mark and columns' names."""

import csv
import re
from itertools import takewhile
from statistics import mode
from typing import NamedTuple

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES
from epistore.sources.containers.lines import Line, lines_of

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
# pyarrow's own list also has "NaN" and "None", which are a number and a word.
EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null")

_SAMPLE_BYTES = 2**17
_SNIFFED_LINES = 40
_NUMBER = re.compile(r"[-+]?(?:[0-9]*([.,]?)[0-9]+|[0-9]+\.)(?:e[-+]?[0-9]+)?", re.I)
_VALUE = re.compile(
    rf"{_NUMBER.pattern}|[-+]?(?:nan|inf(?:inity)?)|true|false|[\[(].*[\])]", re.I | re.S
)
_QUOTES_OR_BRACKETS = re.compile(r'(?<!\w)"[^"]*+(?:"|\Z)|[\[(][^\n;\t|\[\]()]*+[\])]')

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES - 1))  # it is 128 KiB otherwise


class CsvLayout(NamedTuple):
    delimiter: str
    decimal_mark: str
    is_padded: bool
    """Whether cells start with spaces that are not part of their value, as in `1, 2`."""
    names: list[str]
    """The columns' names from the header, or their numbers if there is none. A name may be empty.
    """
    width: int
    """The number of cells in a row. It is one more than the names if rows end in a delimiter."""
    start: Line | None
    """The first line of values."""


def layout_of(file: File) -> CsvLayout:
    lines = _sample(file)
    texts = [line.data.decode(errors="replace") for line in lines]
    comments = list(takewhile(re.compile(r"#\s").match, texts))
    lines, texts = lines[len(comments) :], texts[len(comments) :]
    delimiter = _delimiter(texts)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    rows, starts, start = [], [], 0
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows.append(cells)
            starts.append(lines[start])
        start = reader.line_num
    if not rows:
        raise SourceError(f"{file}: it has no rows. Fetch it again, or remove it.")
    header, first = _header(file, rows)
    values = rows[first:] or rows
    width = mode(map(len, values))
    filled = width - (not any(row[-1] for row in values))
    if header is None:  # np.savetxt writes it as a comment
        last = [comment[1:].strip() for comment in comments[-1:]]
        header = next(csv.reader(last, delimiter=delimiter, skipinitialspace=True), [])
        header = header if len(header) in (filled, width) else list(map(str, range(filled)))
    names = [name.strip() for name in (header[0].removeprefix("#"), *header[1:])]
    return CsvLayout(
        delimiter,
        _decimal_mark(file, values, delimiter),
        delimiter == " " or _is_padded(texts[:_SNIFFED_LINES], delimiter, names),
        names,
        width if len(names) == width + 1 and not names[-1] else max(width, len(names)),
        starts[first] if rows[first:] else None,
    )


def _sample(file: File) -> list[Line]:
    lines: list[Line] = []
    for line in lines_of(file):
        if not lines and (b"\0" in line.data or line.data.startswith(b"\xff\xfe")):
            raise SourceError(f"{file}: it is UTF-16 or not text at all. Save it as CSV in UTF-8.")
        lines.append(line)
        if line.offset > _SAMPLE_BYTES and len(lines) > 3:
            break
    return lines


def _delimiter(lines: list[str]) -> str:
    """The delimiter. It is a space only if nothing else fits, since text and printed vectors hold
    spaces too."""
    import clevercsv  # importing it takes 0.2 s

    # What is in quotes or brackets is one cell, and numbers that are all alike are sniffed faster.
    sample = "".join(lines)
    for _ in range(4):  # brackets within brackets
        sample = _QUOTES_OR_BRACKETS.sub("x", sample)
    sample = re.sub("[0-9]+", "1", "\n".join(sample.splitlines()[:_SNIFFED_LINES]))
    dialect = clevercsv.Sniffer().sniff(sample, ",;\t|")
    return (dialect and dialect.delimiter) or " "


def _is_padded(lines: list[str], delimiter: str, names: list[str]) -> bool:
    """Whether spaces follow the delimiters. Only a space before a number, a quote or a column's
    name shows that, since text may start with one."""
    text = _QUOTES_OR_BRACKETS.sub('"', "".join(lines))
    number = f"{_NUMBER.pattern}\\s*(?:[{delimiter}]|$)"
    if re.search(f'(?:^|[{delimiter}]) +(?:{number}|")', text, re.M):
        return True
    return any(f"{delimiter} {name}" in text for name in names[1:] if name.isidentifier())


def _header(file: File, rows: list[list[str]]) -> tuple[list[str] | None, int]:
    """The names, if a row has them, and the index of the first row of values.

    Rows above the header are a title. Without a header, no row that holds a value is passed over.
    """
    usual = mode(sum(map(bool, row)) for row in reversed(rows))
    for at, row in enumerate(rows):
        # pandas leaves the name of its index empty, and a spreadsheet fills a title's row up.
        filled = sum(map(bool, row)) if len(row) >= usual else 0
        if filled >= max(min(2, usual), usual - 1) and _are_names(file, row, rows[at + 1 :]):
            return row, at + 1
        if filled >= usual:
            break
    first = next((at for at, row in enumerate(rows) if not _has_only_words(row)), 0)
    is_below_names = first and sum(map(bool, rows[first - 1])) > 1
    return rows[first - 1] if is_below_names else None, first


def _has_only_words(row: list[str]) -> bool:
    return not (any(map(_VALUE.fullmatch, row)) or all(cell in EMPTY for cell in row))


def _are_names(file: File, row: list[str], below: list[list[str]]) -> bool:
    """Whether a row is the header, and not the first row of values."""
    if _has_only_words(row):
        return True
    values = [cell for cell in row if _VALUE.fullmatch(cell)]
    if not all(map(str.isdecimal, values)):
        return False
    columns = list(zip(*(each for each in below if len(each) >= len(row)), strict=False))
    for cell, column in zip(row, columns, strict=False):
        if cell not in (*values, *EMPTY) and all(map(_VALUE.fullmatch, column)):
            return True  # a word above numbers, as in "time,0,1"
    if values != list(map(str, range(len(row) - (not row[0])))) or not columns:
        return False
    # Either pandas has numbered the columns, or the first values happen to be 0, 1, 2.
    if not row[0]:
        return True
    if all(any(cell.lstrip("-").isdecimal() for cell in column) for column in columns):
        return False
    if len(row) > 2 or any(cell.endswith(".0") for column in columns for cell in column):
        return True
    raise SourceError(
        f"{file}: its first row, {' '.join(row)}, may be values or the columns' numbers. Write "
        "0 as 0.0 if it is values, and otherwise remove the row."
    )


def _decimal_mark(file: File, rows: list[list[str]], delimiter: str) -> str:
    cells = (cell for row in rows for cell in row) if delimiter != "," else ()
    numbers = [number for number in map(_NUMBER.fullmatch, cells) if number and number[1]]
    if not (commas := [number[0] for number in numbers if number[1] == ","]):
        return "."
    # Semicolons go with decimal commas. Between other delimiters, 1,234 may be a whole number.
    are_thousands = all(re.fullmatch("-?[1-9][0-9]{,2},[0-9]{3}", each) for each in commas)
    if len(commas) < len(numbers) or (are_thousands and delimiter != ";"):
        raise SourceError(
            f"{file}: the comma in {commas[0]} may be the decimal mark or separate thousands. Save "
            "the numbers with decimal points, and without separators for thousands."
        )
    return ","
