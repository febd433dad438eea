"""Results print as tables, in a terminal and in a notebook, and are saved as CSV and LaTeX."""

import csv
import html
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


def decimals(uncertainty: float) -> int:
    """How many decimals show two digits of an uncertainty."""
    return max(0, 1 - math.floor(math.log10(uncertainty))) if uncertainty > 0 else 2


class PlusMinus(NamedTuple):
    """A cell with an uncertainty. In a CSV file it fills two columns."""

    value: float
    uncertainty: float

    def __str__(self) -> str:
        places = decimals(self.uncertainty)
        return f"{round(self.value, places) + 0.0:.{places}f} ± {self.uncertainty:.{places}f}"


def cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)


def _spreadsheet_text(value: Any) -> Any:
    """A spreadsheet would run a name such as =A1 as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Iterable[Sequence[Any]]

    def __str__(self) -> str:
        rows = [list(self.header), *([cell(value) for value in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([self.title, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell(value))}</{tag}>" for value in row) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><caption>{html.escape(self.title)}</caption>{line('th', self.header)}{body}</table>"

    def to_csv(self) -> str:
        """With numbers at full precision."""
        columns: list[list[Any]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([name, *(each.value if isinstance(each, PlusMinus) else each for each in cells)])
            if any(isinstance(each, PlusMinus) for each in cells):
                columns.append([f"{name} uncertainty", *(getattr(each, "uncertainty", None) for each in cells)])
        text = io.StringIO()
        csv.writer(text).writerows(map(_spreadsheet_text, row) for row in zip(*columns, strict=True))
        return text.getvalue()

    def to_latex(self) -> str:
        """A `tabular` that needs no package."""

        def line(row: Sequence[Any]) -> str:
            return " & ".join(cell(value).translate(str.maketrans(LATEX)) for value in row) + r" \\"

        start = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        lines = [start, r"\hline", line(self.header), r"\hline", *map(line, self.rows), r"\hline", r"\end{tabular}"]
        return "\n".join([f"% {' '.join(self.title.split())}", *lines, ""])


class Shown:
    """A result that displays its `table`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
