"""A spectrum as YODA reference data for Rivet."""

import json
import re
from typing import Any

import numpy as np

from pyhf_neural.aliases import PathLike
from pyhf_neural.covariance import modes
from pyhf_neural.errors import UserError, optional
from pyhf_neural.results.budget import Shift
from pyhf_neural.results.spectrum import Spectrum
from pyhf_neural.storage import atomic, file_name


def write_yoda(spectrum: Spectrum, path: PathLike, *, analysis: str = "ANALYSIS") -> None:
    """Write each spectrum as a YODA estimate, under ``/REF/<analysis>/<name>``.

    Every uncertainty is a signed shift that is fully correlated between bins. The statistical one is split into its
    modes, `data_0`, `data_1` and so on, because unfolded bins are correlated. Their outer products add up to the
    covariance. YODA's own `covarianceMatrix` drops their signs, and is right only on its diagonal.

    Parameters
    ----------
    spectrum
        If it knows its luminosity, the cross-section is written. Pass ``spectrum.normalised()`` for the shapes.
    path
        A ``.yoda`` or ``.yoda.gz`` file. This needs the ``yoda`` extra.
    analysis
        The name of the Rivet analysis.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> pn.write_yoda(pn.Spectrum.example(), "reference.yoda", analysis="MY_TTBAR")
    """
    if not re.fullmatch(r"[\w-]+", analysis, flags=re.ASCII):
        raise UserError(f"The name of a Rivet analysis has only letters, digits, _ and -, unlike {analysis!r}.")
    library = optional("babyyoda", "yoda")
    published = spectrum.cross_section() if spectrum.luminosity else spectrum
    statistical = modes(published.statistical_covariance, 1e-9)
    shifts = {f"data_{i}": Shift("data", mode, -mode) for i, mode in enumerate(statistical)} | published.breakdown
    estimates = [_estimate(published, name, shifts, f"/REF/{analysis}/{file_name(name)}") for name in published.slices]
    with atomic(path) as partial:
        library.write_grogu(estimates, str(partial), gz=str(path).endswith(".gz"))


def _estimate(spectrum: Spectrum, name: str, shifts: dict[str, Shift], key: str) -> Any:
    axes, part = spectrum.responses[name].observable.axes, spectrum.slices[name]
    module = optional(f"babyyoda.grogu.estimate{len(axes)}d_v3", "yoda")
    kind = getattr(module, f"GROGU_ESTIMATE{len(axes)}D_V3")
    shifts = {label: shift for label, shift in shifts.items() if shift.up[part].any() or shift.down[part].any()}
    # YODA takes a label that starts with "stat" or "uncor" as uncorrelated between bins.
    labels = [re.sub(r"^(?=stat|uncor)", "sys_", file_name(label), flags=re.IGNORECASE) for label in shifts]
    columns = [spectrum.values, *(each.down for each in shifts.values()), *(each.up for each in shifts.values())]
    table = np.array(columns).T[part].reshape(*(axis.size for axis in axes), -1)
    # YODA also lists the flow bins, and runs through the first axis fastest.
    table = np.pad(table, [(1, 1)] * len(axes) + [(0, 0)], constant_values=np.nan).swapaxes(0, len(axes) - 1)
    bins = [
        kind.Bin(row[0], labels, row[1 : 1 + len(labels)], row[1 + len(labels) :])
        for row in table.reshape(-1, len(columns)).tolist()
    ]
    edges = [axis.edges.tolist() for axis in axes]
    # The annotations are YAML, of which a JSON string is a safe part.
    annotations = {"Path": key, "IsRef": "1", "Title": json.dumps(" and ".join(axis.title for axis in axes))}
    return kind(annotations, key, d_bins=bins, d_edges=edges if len(axes) > 1 else edges[0], d_error_labels=labels)
