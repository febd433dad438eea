"""Data to a Spectrum."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import linalg

from pyhf_neural.aliases import Array
from pyhf_neural.covariance import correlation, widths
from pyhf_neural.errors import UserError
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.results.budget import CONSTRAINED
from pyhf_neural.results.observable import Functions, Observable, observe
from pyhf_neural.results.spectrum import FEWEST_ENTRIES, Spectrum
from pyhf_neural.unfold.measurement.cells import Binner
from pyhf_neural.unfold.measurement.counting import Counter, Tally, blocks, summed
from pyhf_neural.unfold.measurement.reference import Reference, Weighted
from pyhf_neural.unfold.measurement.setup import Setup
from pyhf_neural.unfold.measurement.shifts import Summer, Varied
from pyhf_neural.unfold.measurement.solution import entries, solve
from pyhf_neural.unfold.measurement.validation import Validation

if TYPE_CHECKING:
    from pyhf_neural.unfold.unfolder import Unfolder

log = logging.getLogger(__name__)

# Enough rows to place the cells' edges at quantiles.
EXAMPLES = 20_000
# With fewer effective simulated entries in a bin, their own variance is not known to a factor of two.
FEWEST_SIMULATED = 5


def measure(
    unfolder: "Unfolder",
    data: Any,
    axes: Any,
    *,
    cut: str | None = None,
    overflow: bool = False,
    merge: bool = False,
    functions: Functions | None = None,
    background: Any = (),
    variations: Mapping[str, Any] | None = None,
    generators: Mapping[str, Any] | None = None,
    validate: bool = True,
    draws: int = 8,
    seed: int = 0,
    conditioning: Any = None,
) -> Spectrum:
    """Unfold data into spectra, with the whole uncertainty budget, the matrix A and the validation.

    Parameters
    ----------
    data
        Files, arrays or a `Sample`. Only the reco branches are read.
    axes
        A hist axis that is named after a truth-level expression, a tuple of two, or a dict of several spectra by
        name. An axis' label, such as ``"$H_T$ [GeV]"``, gives the spectrum's label and unit.
    cut
        A truth-level expression that narrows the fiducial region.
    overflow
        Whether the last bin of each axis also holds everything above it.
    merge
        Whether to join bins with fewer than 20 expected entries to their neighbours.
    functions
        Python observables, by the name that an axis has. Each takes an awkward array of truth-level events or objects
        and returns a number for each, or NaN where it has none.
    background
        What to subtract: a dict by name, or a list, of samples or of `Background`.
    variations
        Detector variations by name: a `DetectorVariation`, a pair of simulations ``(nominal, up)``, or the data
        under the variation.
    generators
        Other generators' simulations by name, with truth and reco branches. Each is reweighted like the data and
        unfolded, and what it misses its own truth by is a source.
    validate
        Whether to run the checks that fill `Spectrum.validation`. They change no value and no uncertainty.
    draws
        An even number of draws for each event or object.
    seed
        The same seed gives the same result.
    conditioning
        A result of `condition`, from which the fit of the prior starts.

    Returns
    -------
    Spectrum
        In numbers of fiducial events or objects.

    Examples
    --------
    >>> import hist, numpy as np, pyhf_neural as pn
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 6000))
    >>> unfolder = pn.Unfolder(features={"x": {"truth": "true_x", "reco": "reco_x"}}, steps=100)
    >>> _ = unfolder.fit({"true_x": x[1000:], "reco_x": (x + 0.3 * noise)[1000:]})
    >>> axis = hist.axis.Variable([-9, 0, 9], name="x", label="$x$ [GeV]")
    >>> spectrum = unfolder.spectrum({"reco_x": (x + 0.3 * noise)[:1000]}, axis, validate=False)
    >>> spectrum.values.round(-2)
    array([500., 500.])
    """
    named = axes if isinstance(axes, Mapping) else {"spectrum": axes}
    if not named:
        raise UserError("Give at least one axis.")
    observables = [Observable.of(each, cut, overflow=overflow, merge=merge) for each in named.values()]
    functions = dict(functions or {})
    # A mistake in an observable should show before the prior is fitted.
    table = unfolder.simulation[:: len(unfolder.simulation) // EXAMPLES + 1]
    observe(
        unfolder.model.truth,
        [text for each in observables for text in each.expressions],
        table.truth[table.passes_truth][:100],
        functions,
    )
    with one_blas_thread():
        setup = Setup.of(unfolder, data, background, draws, seed, conditioning)
        counter, notes = _counter(setup, [*observables, Observable([], cut)], functions), list(setup.prior.concerns)
        for name, asked, used in zip(named, observables, counter.truth.observables, strict=False):
            if used.size < asked.size:
                notes.append(f"Sparse bins of '{name}' were merged as asked, from {asked.size} to {used.size}.")
        varied = list(setup.varied(variations or {}, generators or {}))
        spectrum = _spectrum(setup, counter, list(named), varied, validate)
    notes += spectrum.notes
    for note in [*notes, *(f"The check '{k}' failed." for k, v in spectrum.validation.items() if not v["passed"])]:
        log.warning("%s", note)
    used_functions = [name for name in functions if any(name in each.expressions for each in observables)]
    return replace(spectrum, notes=notes, functions=functions, function_names=used_functions)


def _counter(setup: Setup, observables: list[Observable], functions: Functions) -> Counter:
    model, table, weights = setup.unfolder.model, setup.thinned.table, setup.thinned.weights(setup.prior)
    rng, true = np.random.default_rng(setup.data.seed), abs(weights) * table.passes_truth
    examples = table.truth[rng.choice(len(table), EXAMPLES, p=true / true.sum())]
    truth = Binner.of(model.truth, observables, functions, examples)
    if any(each.merge for each in observables):
        seen = (table.passes_truth & table.passes_reco)[:, None]
        expected = weights @ truth.counts(table.truth, seen) @ truth.binning / setup.event_weight
        observables = [_merged(each, expected[part]) for each, part in zip(observables, truth.parts, strict=True)]
        truth = Binner.of(model.truth, observables, functions, examples)
    reco = setup.data.rows.values[:: len(setup.data.rows) // EXAMPLES + 1]
    truth = truth.with_classes(examples, true.sum() ** 2 / (true**2).sum())
    return Counter(model, setup.prior, truth, Binner.of(model.reco, observables, functions, reco))


def _merged(observable: Observable, expected: Array) -> Observable:
    """Join bins from the left until each expects enough entries. What remains joins the last."""
    if not observable.merge:
        return observable
    starts, axis = [0], observable.axes[0]
    for stop in range(1, observable.size + 1):
        if expected[starts[-1] : stop].sum() >= FEWEST_ENTRIES:
            starts.append(stop)
    if len(starts) == 1:
        raise UserError(f"The spectrum of '{axis.expression}' expects fewer than {FEWEST_ENTRIES} entries in all.")
    return replace(observable, axes=[axis._replace(edges=axis.edges[[*starts[:-1], observable.size]])])


def _spectrum(setup: Setup, counter: Counter, names: list[str], varied: list[Varied], validate: bool) -> Spectrum:
    reference = Reference.of(counter, setup.thinned, setup.data.draws, setup.simulation_seed)
    weighted = Weighted.of(reference, setup.prior, setup.thinned.weights(setup.prior))
    pieces = [setup.data, *(each.times(-1) for each in setup.subtracted.values())]
    data, *backgrounds = tallies = [
        weighted.estimator.tally(replace(each.rows, weight=each.weight), each.draws, each.seed) for each in pieces
    ]
    total, solution = summed(tallies), solve(weighted, data, backgrounds, setup.event_weight)
    shifts, reco_shifts = Summer(weighted, zip(pieces, tallies, strict=True)).shifts(varied)
    scaling = [
        tally.linear
        for tally, each in zip(backgrounds, setup.backgrounds.values(), strict=True)
        if not each.data_driven
    ]

    # The last bin is the fiducial total.
    unfolder, keys = setup.unfolder, [*names, "fiducial" if "fiducial" not in names else " ".join(names) + " total"]
    joint = Spectrum(
        responses=dict(zip(keys, weighted.responses, strict=True)),
        values=solution.values,
        sources=solution.sources,
        variations=shifts,
        offset=total.linear - solution.values,
        entries=solution.entries,
        reco=total.reco @ counter.reco.binning,
        subtracted=-sum(scaling, np.zeros(len(solution.values))),
        settings=unfolder.settings,
        tree=unfolder.tree,
        weight=unfolder.weight,
        migrations=dict(zip(keys, weighted.migrations, strict=True)),
    )
    spectrum, fiducial = joint.only(*names), joint.only(keys[-1])
    spectrum = replace(spectrum, offset=spectrum.offset + _leverage(total, spectrum.fit_covariance))
    checks = Validation(setup, weighted, total, solution, varied, reco_shifts).results() if validate else {}
    provenance = {"seed": setup.data.seed, "draws": setup.data.draws, "training_seed": unfolder.seed}
    provenance["training_objects"] = len(unfolder.simulation)
    return replace(
        spectrum, fiducial=fiducial, validation=checks, notes=_notes(spectrum, weighted), provenance=provenance
    )


def _notes(spectrum: Spectrum, weighted: Weighted) -> list[str]:
    simulated = entries(weighted.weights @ weighted.true, weighted.weights**2 @ weighted.true)[:-1]
    sparse = spectrum.entries < FEWEST_ENTRIES
    problems = {
        f"fewer than {FEWEST_ENTRIES} effective entries, so their uncertainties are not Gaussian": sparse,
        "data but almost no simulation, so their uncertainties are not reliable": (simulated < FEWEST_SIMULATED)
        & ~sparse,
    }
    return [
        f"{bad.sum()} bin(s), such as {spectrum.labels[bad.argmax()]}, have {problem}."
        for problem, bad in problems.items()
        if bad.any()
    ]


def _leverage(tally: Tally, covariance: Array) -> Array:
    """A bin that fluctuates down gets a smaller variance, and so more weight. To first order that pulls a fit down by
    b = sum of i_e (i_e' C^-1 i_e), about one event for each independent bin."""
    scale = np.outer(widths(covariance), widths(covariance))
    precision, offset = linalg.pinvh(correlation(covariance), atol=CONSTRAINED) / scale, np.zeros(len(covariance))
    for block in blocks(len(tally.kept)):
        rows = tally.kept[block, : len(covariance)].astype(float)
        offset += (tally.shares[block] * ((rows @ precision) * rows).sum(axis=1)) @ rows
    return offset
