"""Results print as tables, in a terminal and in a notebook."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


def cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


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


class Shown:
    """A result that displays its `table`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
