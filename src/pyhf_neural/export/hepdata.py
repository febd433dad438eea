"""A HEPData submission: the spectra, their covariance, A, and the files to test a new prediction."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import chdir
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from pyhf_neural.aliases import Array, PathLike
from pyhf_neural.errors import optional
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import file_name, write_bytes
from pyhf_neural.workspace.files import load_workspace, save_workspace

DIGITS = 10


def _table(
    library: Any, name: str, description: str, independent: Mapping[str, Sequence[Any]], label: str, values: Array
) -> Any:
    table = library.Table(name[:64])
    table.description = description
    for key, column in [*independent.items(), (label, values.ravel().tolist())]:
        variable = library.Variable(
            key,
            is_independent=key != label,
            is_binned=isinstance(column[0], tuple),
            values=list(column),
            zero_uncertainties_warning=False,
        )
        variable.digits = DIGITS
        table.add_variable(variable)
    return table


def _matrix(library: Any, name: str, description: str, rows: str, columns: str, values: Array) -> Any:
    first, second = np.indices(values.shape).reshape(2, -1).tolist()
    return _table(library, name, description, {rows: first, columns: second}, name, values)


def write_hepdata(
    spectrum: Spectrum, path: PathLike, *, workspace: Any = None, comment: str = "Unfolded with pyhf-neural."
) -> None:
    """Write the archive (.tar.gz) to upload. HEPData's validator has accepted it."""
    library = optional("hepdata_lib", "hepdata")
    submission, workspace = library.Submission(), workspace and load_workspace(workspace)
    submission.comment = comment
    for index, (name, response) in enumerate(spectrum.responses.items(), start=1):
        part, axes, stem = spectrum.slices[name], response.observable.axes, f"{index} {file_name(name)}"
        bins = zip(*product(*(pairwise(axis.edges.tolist()) for axis in axes)), strict=True)
        independent = {axis.expression: column for axis, column in zip(axes, bins, strict=True)}
        table = _table(
            library,
            f"Spectrum {stem}",
            f"The unfolded spectrum '{name}'.",
            independent,
            "Unfolded yield",
            spectrum.values[part],
        )
        for source, covariance in spectrum.by_source.items():
            if covariance[part, part].any():
                uncertainty = library.Uncertainty(source)
                uncertainty.values = np.sqrt(abs(covariance.diagonal()[part])).tolist()
                table.variables[-1].add_uncertainty(uncertainty)
        submission.add_table(table)
        cells = "; ".join(f"{axis.expression}: {np.round(axis.edges, 6).tolist()}" for axis in response.cells.fine)
        description = f"Unfolded yield per true object. Truth cells start with the underflow. Their edges: {cells}."
        submission.add_table(
            _matrix(library, f"A {stem}", description, "Unfolded bin", "Truth cell", response.marginal)
        )
    for name, description, values in (
        ("Covariance", "Of all spectra's bins in turn, as estimates of the true spectrum.", spectrum.covariance),
        (
            "Fit covariance",
            "Of all spectra's bins in turn, about a prediction passed through A.",
            spectrum.fit_covariance,
        ),
    ):
        submission.add_table(_matrix(library, name, description, "Bin", "Other bin", values))
    description = (
        "Add this to the unfolded yields in a fit. It cancels the bias from estimating their covariance on the data."
    )
    submission.add_table(
        _table(
            library, "Fit offset", description, {"Bin": list(range(len(spectrum.offset)))}, "Offset", spectrum.offset
        )
    )

    # hepdata_lib writes its archive into the working directory.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        spectrum.save("spectrum.json")
        submission.add_additional_resource(
            "The spectrum, for pyhf_neural.Spectrum.load", "spectrum.json", copy_file=True
        )
        if workspace:
            save_workspace("workspace.json", workspace)
            submission.add_additional_resource(
                "The likelihood", "workspace.json", copy_file=True, file_type="HistFactory"
            )
        submission.create_files("submission")
        archive = Path("submission.tar.gz").read_bytes()
    write_bytes(path, archive)
