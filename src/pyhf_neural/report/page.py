"""One self-contained HTML page, with its plots also saved as PDF, and its tables as CSV and LaTeX."""

import base64
import io
from importlib.resources import files
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from pyhf_neural.aliases import Json
from pyhf_neural.display import Table
from pyhf_neural.report import style
from pyhf_neural.report.figures import output_name
from pyhf_neural.storage import write_bytes


@style.styled
def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    # The layout is settled now, and the PDF need not repeat it.
    figure.set_layout_engine("none")
    return base64.b64encode(buffer.getvalue()).decode()


class Page:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.written: list[Path] = []
        self.headlines: list[tuple[str, str]] = []
        self.checks: list[tuple[bool, str]] = []
        self.sections: list[tuple[str, list[Json]]] = []

    def headline(self, result: str, detail: str) -> None:
        self.headlines.append((result, detail))

    def check(self, passed: bool, statement: str) -> None:
        self.checks.append((bool(passed), statement))

    def section(self, title: str) -> None:
        self.sections.append((title, []))

    def heading(self, title: str) -> None:
        self.sections[-1][1].append({"heading": title})

    def text(self, sentence: str) -> None:
        self.sections[-1][1].append({"text": sentence})

    def table(self, table: Table, *, name: str | None = None, folded: bool = False) -> None:
        """A table with a `name` is also saved as CSV and LaTeX."""
        table = table._replace(rows=list(table.rows))
        self.sections[-1][1].append({"table": table._repr_html_(), "title": table.title, "folded": folded})
        for suffix, content in (("csv", table.to_csv()), ("tex", table.to_latex())) if name else ():
            self.written.append(self.folder / "tables" / output_name(str(name), suffix))
            write_bytes(self.written[-1], content.encode())

    def figures(self, group: str, figures: style.Figures, *, wide: bool = False) -> None:
        for index, (name, figure) in enumerate(figures.items()):
            self.sections[-1][1].append(
                {"image": _png(figure), "title": f"{group}: {name}", "wide": wide, "folded": wide and index > 1}
            )
            self.written.append(
                style.save(
                    figure, self.folder / "plots" / self.sections[-1][0].lower() / output_name(f"{group} {name}", "pdf")
                )
            )

    def write(self, provenance: Json) -> list[Path]:
        template = jinja2.Environment(autoescape=True).from_string(
            files(__package__).joinpath("report.html").read_text("utf-8")
        )
        page = template.render(
            headlines=self.headlines,
            concerns=list(dict.fromkeys(statement for passed, statement in self.checks if not passed)),
            passed=[statement for passed, statement in self.checks if passed],
            sections=[section for section in self.sections if section[1]],
            **provenance,
        )
        write_bytes(self.folder / "report.html", page.encode())
        return [*self.written, self.folder / "report.html"]
