"""A HEPData submission: cross-sections, signed shifts, covariances, and the files to test a new prediction."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.config.measurement import Publication
from pyhf_neural.errors import optional
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import file_name, write_bytes
from pyhf_neural.workspace.files import load_workspace, save_workspace

log = logging.getLogger(__name__)

DIGITS = 10
# HEPData takes 10 MB a table, and an entry of a matrix needs up to 70 bytes.
MOST_ENTRIES = 120_000
# Of a source that is a covariance, so many modes are listed with their signs. The rest is one unsigned entry.
SIGNED_MODES = 3


def write_hepdata(spectrum: Spectrum, path: PathLike, *, workspace: Any = None, **publication: Any) -> None:
    """Write the archive to upload to HEPData, after its validator has accepted it.

    Parameters
    ----------
    spectrum
        If it knows its luminosity, the tables hold cross-sections, and otherwise numbers of events. Each spectrum
        comes absolute and normalised, with its uncertainties by source and its covariances.
    path
        The ``.tar.gz`` file.
    workspace
        A workspace or its file, to attach.
    **publication
        `comment`, `reaction`, `energy` and `qualifiers`, as under `publication` in an analysis file. A run's spectrum
        remembers them.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> pn.write_hepdata(pn.Spectrum.example(), "submission.tar.gz", comment="Our ttbar cross-sections.")
    """
    library = optional("hepdata_lib", "hepdata")
    about = Publication.parse(spectrum.provenance.get("publication", {}) | publication)
    published = spectrum.cross_section() if spectrum.luminosity else spectrum
    submission, workspace = library.Submission(), workspace and load_workspace(workspace)
    submission.comment = about.comment or _summary(published)
    for table in _Tables(library, about, published.luminosity).of(published):
        submission.add_table(table)

    # hepdata_lib writes its archive into the working directory.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        spectrum.save("spectrum.json")
        description = "The spectra with the matrix A, for pyhf_neural.Spectrum.load"
        submission.add_additional_resource(description, "spectrum.json", copy_file=True)
        if workspace:
            save_workspace("workspace.json", workspace)
            submission.add_additional_resource(
                "The likelihood", "workspace.json", copy_file=True, file_type="HistFactory"
            )
        submission.create_files("submission")
        archive = Path("submission.tar.gz").read_bytes()
    write_bytes(path, archive)
    if failed := [name for name, check in spectrum.validation.items() if not check["passed"]]:
        log.warning("These spectra failed the checks %s. Understand why before you submit them.", failed)


def _summary(spectrum: Spectrum) -> str:
    titles = [" and ".join(axis.title for axis in each.observable.axes) for each in spectrum.responses.values()]
    return f"Fiducial {'cross-sections' if spectrum.is_cross_section else 'yields'} in {'; '.join(titles)}."


def _quantity(spectrum: Spectrum, name: str) -> str:
    axes = spectrum.responses[name].observable.axes
    if not spectrum.is_cross_section:
        return "Share of the events" if spectrum.is_normalised else "Events"
    top = (r"$\sigma$", r"d$\sigma$", r"d$^2\sigma$")[len(axes)]
    ratio = f"{top}/{' '.join(f'd({axis.title})' for axis in axes)}" if axes else top
    return rf"(1/$\sigma$) {ratio}" if spectrum.is_normalised else ratio


def _errors(spectrum: Spectrum, part: slice) -> Iterator[tuple[str, Array, Array | None]]:
    """Label, up and down for each entry. In each bin, they add up in quadrature to the total."""
    yield "stat", spectrum.statistical[part], None
    rest: dict[str, Array] = {}
    for name, shift in spectrum.breakdown.items():
        if name in spectrum.variations or int(name.rpartition("_")[2]) < SIGNED_MODES:
            yield f"sys,{name}", shift.up[part], shift.down[part]
        else:
            rest[shift.kind] = rest.get(shift.kind, 0) + shift.up[part] ** 2
    yield from ((f"sys,{kind}_rest", np.sqrt(squares), None) for kind, squares in rest.items())


@dataclass(frozen=True)
class _Tables:
    library: Any
    about: Publication
    luminosity: float | None

    def of(self, spectrum: Spectrum) -> Iterator[Any]:
        if spectrum.fiducial and not spectrum.is_normalised:
            yield self._spectrum(spectrum.fiducial, next(iter(spectrum.fiducial.responses)), "Fiducial total")
        stems = {name: f"{index} {file_name(name)[:24]}" for index, name in enumerate(spectrum.responses, start=1)}
        for kind, each in [
            ("", spectrum),
            *([] if spectrum.is_normalised else [("normalised ", spectrum.normalised())]),
        ]:
            for name, part in each.slices.items():
                if kind and part.stop - part.start == 1:
                    continue
                title, unit = f"{kind}spectrum {stems[name]}", each.unit(name)
                yield self._spectrum(each, name, title.capitalize())
                constraint = " The bins have a fixed sum: leave one out to invert it." * each.is_normalised
                for word, matrix in (("Total", each.covariance), ("Statistical", each.statistical_covariance)):
                    text = f"The {word.lower()} covariance of {title}, by bin number.{constraint}"
                    yield from self._matrix(f"{word} cov. {kind}{stems[name]}", text, matrix[part, part], unit)
        text = "The total covariance of all spectra, with the bins of each in turn, in the units of their tables."
        yield from self._matrix("Covariance", text, spectrum.covariance, "")
        for name, migration in spectrum.migrations.items():
            text = "The probability to be reconstructed in a bin (first index), given the true bin (second index)."
            # A true bin without simulation has no probabilities, which HEPData writes as a dash.
            matrix = np.where(np.isnan(migration.matrix), "-", migration.matrix.astype(object))
            yield from self._matrix(f"Migration {stems[name]}", text, matrix, "", "Probability")

    def _variable(self, name: str, values: Sequence[Any], unit: str | None, independent: bool) -> Any:
        variable = self.library.Variable(
            name,
            is_independent=independent,
            is_binned=isinstance(values[0], tuple),
            units=unit or "",
            values=list(values),
            zero_uncertainties_warning=False,
        )
        variable.digits = DIGITS
        return variable

    def _table(self, name: str, description: str, variables: Sequence[Any]) -> Any:
        table, about = self.library.Table(name), self.about
        table.description, table.location = description, name
        table.keywords = {"reactions": [about.reaction]} if about.reaction else {}
        table.keywords |= {"cmenergies": [about.energy]} if about.energy else {}
        qualifiers: Mapping[str, tuple[Any, str]] = {
            "RE": (about.reaction, ""),
            "SQRT(S)": (about.energy, "GeV"),
            "LUMINOSITY": (self.luminosity, "1/pb"),
            **{key: (value, "") for key, value in about.qualifiers.items()},
        }
        for key, (value, unit) in qualifiers.items():
            if value is not None:
                variables[-1].add_qualifier(key, value, unit)
        for variable in variables:
            table.add_variable(variable)
        return table

    def _spectrum(self, spectrum: Spectrum, name: str, title: str) -> Any:
        observable, part = spectrum.responses[name].observable, spectrum.slices[name]
        bins = zip(*product(*(pairwise(axis.edges.tolist()) for axis in observable.axes)), strict=True)
        axes = [
            self._variable(axis.title, each, axis.unit, True) for axis, each in zip(observable.axes, bins, strict=True)
        ]
        quantity = _quantity(spectrum, name)
        measured = self._variable(quantity, spectrum.values[part].tolist(), spectrum.unit(name), False)
        for label, up, down in _errors(spectrum, part):
            if up.any() or (down is not None and down.any()):
                uncertainty = self.library.Uncertainty(label, is_symmetric=down is None)
                uncertainty.values = up.tolist() if down is None else list(zip(down.tolist(), up.tolist(), strict=True))
                measured.add_uncertainty(uncertainty)
        sentences = [
            f"{quantity} in the fiducial region, at particle level.",
            *([f"It counts what passes {observable.cut}."] if observable.cut else []),
            *(f"The last bin of {axis.title} includes the overflow." for axis in observable.axes if axis.overflow),
            "A signed uncertainty is the change of the result with its source one standard deviation up or down, and "
            "is correlated with the same label in every table.",
            *["The correlations of 'stat' and of the '_rest' entries are in the covariance tables."] * bool(axes),
        ]
        table = self._table(title, " ".join(sentences), [*(axes or [self._region()]), measured])
        if spectrum.is_cross_section:
            table.keywords["observables"] = [("SIG", "DSIG/DX", "D2SIG/DX/DY")[len(axes)]]
        return table

    def _region(self) -> Any:
        return self._variable("Region", ["fiducial"], None, True)

    def _matrix(self, name: str, text: str, values: Array, unit: str, quantity: str = "Covariance") -> Iterator[Any]:
        """A large matrix is split by its rows."""
        step = MOST_ENTRIES // len(values)
        for start in range(0, len(values), step):
            block = values[start : start + step]
            first, second = (np.indices(block.shape).reshape(2, -1) + np.array([[start + 1], [1]])).tolist()
            variables = [
                self._variable("Bin", first, None, True),
                self._variable("Other bin", second, None, True),
                self._variable(quantity, block.ravel().tolist(), unit and f"({unit})^2", False),
            ]
            yield self._table(name + (f" from {start + 1}" if step < len(values) else ""), text, variables)
