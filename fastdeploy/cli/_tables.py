"""Reads the rows of a CSV file as spreadsheets save it: with commas, semicolons or tabs."""

from __future__ import annotations

import contextlib
import csv
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from .._input_limits import LINE
from ._fields import kind_of
from ._lines import all_lines, name_of

_COLUMNS = {"prompt", "messages"}
_NO_SEPARATOR = "\x1f"


def separator_of(header: str) -> str | None:
    """The one that gives a column of prompts. With only that column, a comma is plain text."""
    for separator in _NO_SEPARATOR, "\t", ";", ",", "|":
        with contextlib.suppress(csv.Error):
            names = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
            if _COLUMNS & {name.strip().lower() for name in names}:
                return separator
    return None


def read_rows(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row that is not blank, after a name that says where it starts."""
    lines, skipped, header = all_lines(path), 0, ""
    # Excel may name the separator in a line of its own.
    while re.fullmatch(r"[\s,;]*|sep=.", header):
        if (line := next(lines, None)) is None:
            return
        header, skipped = line, skipped + 1
    if not (separator := separator_of(header)):
        raise ValueError(
            f"the first row of {name_of(path)} must name a column prompt or messages, got "
            f"{reprlib.repr(header)}. To take each line as a prompt, give --input-format text"
        )
    csv.field_size_limit(LINE.most)
    # People who type a table put a space after each comma.
    style: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in header}
    columns = [_column(name) for name in next(csv.reader([header], **style))]
    if len(named := list(filter(None, columns))) > len(set(named)):
        raise ValueError(f"two columns of {name_of(path)} have one name: {reprlib.repr(header)}")

    reader = csv.reader((line + "\n" for line in lines), strict=True, **style)
    while True:
        name = f"line {skipped + reader.line_num + 1} of {name_of(path)}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            why = "a quote is not closed" if "end of data" in str(error) else "a quote is misplaced"
            why = str(error) if "limit" in str(error) else why
            raise ValueError(
                f'{name} is not valid CSV: {why}. Within quotes, write " as ""'
            ) from None
        if "".join(cells[len(columns) :]).strip():
            raise ValueError(
                f"{name} has more cells than the header: quote a cell that holds {separator!r}"
            )
        if "".join(cells).strip():
            row = zip(columns, cells + [""] * len(columns), strict=False)
            yield name, {column: _value(kind_of(column), cell) for column, cell in row if column}


def _column(name: str) -> str:
    return name.strip().lower() if kind_of(name.strip().lower()) else name.strip()


def _value(kind: type | str | None, cell: str) -> Any:
    """A cell is text, unless its column needs something else. An empty one is then absent."""
    if kind in (None, "prompt"):
        return cell
    if not cell or kind == "text" or (kind == "texts" and not cell.startswith('["')):
        return cell or None
    # As a spreadsheet writes them: TRUE, and in many countries 0,5.
    text = cell.lower() if kind is bool else cell.replace(",", ".") if kind is float else cell
    try:
        return json.loads(text) if text.strip() else None
    except (RecursionError, ValueError):
        return cell  # it is refused by name, with the other bad values
