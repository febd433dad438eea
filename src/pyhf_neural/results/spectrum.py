"""Unfolded spectra with their uncertainties. docs/methods/likelihood.md derives what is here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.resources import as_file, files
from typing import Any, NamedTuple, Self

import hist
import numpy as np
from scipy import linalg

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.covariance import correlation, modes
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.results import folding, spectrum_file
from pyhf_neural.results.budget import LUMINOSITY, STATISTICAL, Shift, normalising
from pyhf_neural.results.observable import Functions, slices_of
from pyhf_neural.results.prediction import Prediction
from pyhf_neural.results.response import Migration, Response

# With 20 effective entries, a count's skewness is 0.22, and a Gaussian's 68% interval is right to about 10%.
FEWEST_ENTRIES = 20
# A bin is left out of a channel if the others predict all but this share of its statistical variance.
REDUNDANT = 1e-3
# What a channel's scale must achieve. Its covariance less the Poisson term stays positive definite by this margin;
DEFINITE_MARGIN = 1.3
# the Poisson term, which changes with the prediction, is at most this share of a bin's variance;
POISSON_SHARE = 1 / 15
# and each bin has enough counts for a Poisson term to be Gaussian to about 1%.
GAUSSIAN_COUNTS = 2000
# A pedestal keeps each bin this many standard deviations above 0.
CLEARANCE = 4


class Encoding(NamedTuple):
    """A channel observes scale * (values + offset + pedestal) in the spectrum's `bins`."""

    bins: Array
    scale: float
    pedestal: Array


@dataclass(frozen=True, repr=False)
class Spectrum(Shown):
    """One or more unfolded spectra, with the bins of each in turn. `Unfolder.spectrum` and `run` make it.

    Attributes
    ----------
    values
        The estimate of the true spectrum, (bins,), in events or objects until `cross_section` or `normalised`.
    sources
        Covariances by name, each (bins, bins): `data`, `sampling`, `background`, `simulation`, `training`, `process`
        and `prior`.
    variations
        The sources that have a parameter of their own, by its name: what the expected spectrum gains at `up` and at
        `down`. `breakdown` gives them as they are published.
    validation
        For each check that ran, ``{"p_value": p, "passed": bool}``.
    fiducial
        The total in the fiducial region, as a spectrum with one bin.
    responses, migrations
        By spectrum, the matrix A, and the detector's purity, efficiency and migration matrix.
    offset
        What a fit adds to `values` before it compares them with predictions from `fold`.
    entries, reco, subtracted
        For each bin: the effective number of entries, the detector-level yield, and the unfolded yield of the
        subtracted backgrounds that scale with the luminosity.
    notes
        What makes the data unlike the training, and which bins are sparse or were merged.

    Examples
    --------
    >>> import pyhf_neural as pn
    >>> cross_section = pn.Spectrum.example().cross_section()
    >>> cross_section.unit("ht"), cross_section.hist("ht").shape
    ('pb/GeV', (6,))
    """

    responses: dict[str, Response]
    values: Array
    sources: dict[str, Array]
    variations: dict[str, Shift]
    offset: Array
    entries: Array
    reco: Array
    subtracted: Array
    settings: UnfolderSettings
    tree: str | None = None
    weight: str | None = None
    migrations: dict[str, Migration] = field(default_factory=dict)
    validation: dict[str, Json] = field(default_factory=dict)
    fiducial: "Spectrum | None" = None
    notes: list[str] = field(default_factory=list)
    provenance: Json = field(default_factory=dict)
    luminosity: float | None = None
    luminosity_uncertainty: float = 0.0
    is_normalised: bool = False
    is_cross_section: bool = False
    function_names: list[str] = field(default_factory=list)
    functions: Functions = field(default_factory=dict)

    @property
    def shifts(self) -> dict[str, Array]:
        """The `up` side of each of `variations`."""
        return {name: shift.up for name, shift in self.variations.items()}

    @property
    def by_source(self) -> dict[str, Array]:
        """The covariance of each source. They add up to `covariance`."""
        return self.sources | {
            name if shift.kind == LUMINOSITY else f"{shift.kind}: {name}": shift.covariance
            for name, shift in self.variations.items()
        }

    @property
    def covariance(self) -> Array:
        """The covariance of `values` as an estimate of the true spectrum, (bins, bins)."""
        return np.sum(list(self.by_source.values()), axis=0)

    @property
    def statistical_covariance(self) -> Array:
        """From the finite number of data events, and of draws for each."""
        return np.sum([self.sources[name] for name in STATISTICAL], axis=0)

    @property
    def systematic_covariance(self) -> Array:
        """From everything else, the finite simulation included."""
        return np.sum([part for name, part in self.by_source.items() if name not in STATISTICAL], axis=0)

    @property
    def fit_covariance(self) -> Array:
        """The covariance of `values` about a folded prediction. The prior's pull is in both, and cancels."""
        return sum((shift.covariance for shift in self.variations.values()), self.encoded_covariance)

    @property
    def encoded_covariance(self) -> Array:
        """`fit_covariance` without the `variations`, which a channel keeps as named parameters."""
        return np.sum([part for name, part in self.sources.items() if name != "prior"], axis=0)

    @property
    def uncertainties(self) -> Array:
        """The total uncertainty of each bin."""
        return _deviations(self.covariance)

    @property
    def statistical(self) -> Array:
        """The statistical uncertainty of each bin."""
        return _deviations(self.statistical_covariance)

    @property
    def systematic(self) -> Array:
        """The systematic uncertainty of each bin."""
        return _deviations(self.systematic_covariance)

    @property
    def correlation(self) -> Array:
        """The correlation matrix of `covariance`."""
        return correlation(self.covariance)

    @property
    def breakdown(self) -> dict[str, Shift]:
        """Every systematic source as a signed shift, with the sign that is published: the change of the result when
        it is redone with the source at `up` or at `down`. A higher background thus lowers the spectrum.

        A source that is a covariance gives its independent modes, largest first, as `prior_0`, `prior_1` and so on.
        """
        found = {name: shift.mapped(np.negative) for name, shift in self.variations.items()}
        for name in (name for name in self.sources if name not in STATISTICAL):
            found |= {f"{name}_{i}": Shift(name, mode, -mode) for i, mode in enumerate(modes(self.sources[name], 1e-9))}
        return found

    @property
    def slices(self) -> dict[str, slice]:
        """Where each spectrum's bins lie in `values`."""
        return dict(zip(self.responses, slices_of([each.observable for each in self.responses.values()]), strict=True))

    @property
    def labels(self) -> list[str]:
        """Each bin's range, as text."""
        return [label for response in self.responses.values() for label in response.observable.bin_labels]

    @property
    def conversion(self) -> Array:
        """What turned each bin's events, or its share of them, into `values`."""
        if not self.is_cross_section:
            return np.ones(len(self.values))
        volumes = np.concatenate([response.observable.volumes for response in self.responses.values()])
        return 1 / volumes / (1 if self.is_normalised else self.luminosity or 1)

    def _name(self, name: str | None) -> str:
        if name is not None and name not in self.responses:
            raise unknown("spectrum", name, self.responses)
        return name or next(iter(self.responses))

    def unit(self, name: str | None = None) -> str:
        """The unit of one spectrum's values, such as `pb/GeV`, for a luminosity in 1/pb."""
        if not self.is_cross_section:
            return ""
        below = [axis.unit for axis in self.responses[self._name(name)].observable.axes if axis.unit]
        below = [f"{below[0]}^2"] if len(below) == 2 and below[0] == below[1] else below
        return "/".join(["1" if self.is_normalised else "pb", *below]) if below or not self.is_normalised else ""

    def hist(self, name: str | None = None) -> hist.Hist:
        """One spectrum, by default the first, with the covariance's diagonal as variances."""
        observable, part = self.responses[self._name(name)].observable, self.slices[self._name(name)]
        histogram = hist.Hist(*(axis.as_hist() for axis in observable.axes), storage=hist.storage.Weight())
        histogram[...] = np.column_stack([self.values, self.uncertainties**2])[part].reshape(*observable.shape, 2)
        return histogram

    def truth_axis(self, name: str | None = None) -> Any:
        """The fine axis on which a histogram of a prediction can be passed through A."""
        return self.responses[self._name(name)].cells.fine[0].as_hist()

    def only(self, *names: str) -> Self:
        """Some of the spectra, with the correlations between them."""
        kept = np.concatenate([np.arange(len(self.values))[self.slices[self._name(name)]] for name in names])
        chosen = self._mapped(np.eye(len(self.values))[kept])
        return replace(
            chosen,
            responses={name: self.responses[name] for name in names},
            migrations={name: each for name, each in self.migrations.items() if name in names},
            entries=self.entries[kept],
        )

    def _mapped(self, matrix: Array) -> Self:
        return replace(
            self,
            sources={name: matrix @ part @ matrix.T for name, part in self.sources.items()},
            variations={name: shift.mapped(matrix.dot) for name, shift in self.variations.items()},
            **{name: matrix @ getattr(self, name) for name in ("values", "offset", "reco", "subtracted")},
        )

    def with_luminosity(self, luminosity: float, uncertainty: float = 0.0) -> Self:
        """The same spectrum with the data's luminosity, in 1/pb, and its relative uncertainty.

        That uncertainty scales the subtracted backgrounds, and a cross-section as well.
        """
        if not (0 < luminosity < np.inf and 0 <= uncertainty < 1):
            raise UserError(f"A luminosity must be positive, and its relative uncertainty below 1: {luminosity:g}.")
        if self.is_cross_section and luminosity != self.luminosity:
            raise UserError("This is a cross-section already. Give another luminosity to the spectrum of counts.")
        variations = {name: shift for name, shift in self.variations.items() if shift.kind != LUMINOSITY}
        scaled = self.subtracted + (self.values if self.is_cross_section and not self.is_normalised else 0)
        if uncertainty and scaled.any():
            variations[LUMINOSITY] = Shift(LUMINOSITY, uncertainty * scaled, -uncertainty * scaled)
        return replace(
            self,
            variations=variations,
            fiducial=self.fiducial and self.fiducial.with_luminosity(luminosity, uncertainty),
            luminosity=float(luminosity),
            luminosity_uncertainty=float(uncertainty),
        )

    def cross_section(self, luminosity: float | None = None, uncertainty: float | None = None) -> Self:
        """The spectrum divided by the luminosity and by each bin's width.

        Parameters
        ----------
        luminosity
            In 1/pb. A run's spectrum knows its own.
        uncertainty
            The luminosity's relative uncertainty, which becomes the source `luminosity`.

        Returns
        -------
        Spectrum
            In pb per unit of the axes. Its `fiducial` is the total cross-section in pb. A normalised spectrum gives
            (1/sigma) dsigma/dx. A last bin that holds the overflow is divided by its width as drawn.
        """
        luminosity = self.luminosity if luminosity is None else luminosity
        if luminosity is None:
            raise UserError("A cross-section needs the luminosity.")
        known = self.with_luminosity(luminosity, self.luminosity_uncertainty if uncertainty is None else uncertainty)
        if self.is_cross_section:
            return known
        divided = replace(known, is_cross_section=True, fiducial=known.fiducial and known.fiducial.cross_section())
        return divided._mapped(np.diag(divided.conversion)).with_luminosity(luminosity, known.luminosity_uncertainty)

    def normalised(self) -> Self:
        """Each spectrum divided by its total over its bins. A cross-section then integrates to 1."""
        parts, counts = list(self.slices.values()), self.values / self.conversion
        for name, part in self.slices.items():
            if counts[part].sum() <= 0:
                raise UserError(f"The total of '{name}' is not positive, so it can't be normalised.")
        result = replace(self, is_normalised=True)
        shares, jacobian = normalising(counts, parts)
        result = result._mapped(result.conversion[:, None] * jacobian / self.conversion)
        reco = self.reco / self.conversion
        reco = np.concatenate([reco[part] / (reco[part].sum() or 1) for part in parts])
        result = replace(result, values=result.conversion * shares, reco=result.conversion * reco)
        return result.with_luminosity(self.luminosity, self.luminosity_uncertainty) if self.luminosity else result

    def table(self) -> Table:
        """The bins, with their values and uncertainties."""
        columns: list[Any] = [self.labels, self.values, self.uncertainties, self.statistical, self.systematic]
        header = ["bin", "value", "uncertainty", "statistical", "systematic"]
        if self.is_cross_section:
            units = [self.unit(name) for name, part in self.slices.items() for _ in range(part.start, part.stop)]
            title = "Normalised cross-section" if self.is_normalised else "Cross-section"
            return Table(title, [*header, "unit"], list(zip(*columns, units, strict=True)))
        return Table("Unfolded spectrum", [*header, "reco"], list(zip(*columns, self.reco, strict=True)))

    def fold(self, prediction: Any) -> folding.Folded:
        """Pass a truth-level prediction through A, to what it expects for ``values + offset``.

        Parameters
        ----------
        prediction
            Anything that `Prediction` takes as `truth`. Events are the most precise, and then `truth_axis`.

        Returns
        -------
        Folded
            `values` and `covariance` after A, and `truth` before it, in numbers of events.
        """
        if self.is_normalised or self.is_cross_section:
            raise UserError("Fit the spectrum of counts, before normalising it or dividing it by the luminosity.")
        return folding.fold(self, prediction)

    def compare(self, prediction: Any) -> folding.Comparison:
        """The chi2 of a prediction in the published bins, under the full covariance and the prediction's own.

        Parameters
        ----------
        prediction
            A `Prediction`, anything that it takes as `truth`, or a dict of `Prediction` that add up.

        Returns
        -------
        Comparison
            The prediction in this spectrum's units, and chi2, ndf and p-value for each spectrum and for all.
        """
        self.require_gaussian()
        if isinstance(prediction, Mapping) and any(isinstance(each, Prediction) for each in prediction.values()):
            return folding.compare(self, prediction)
        return folding.compare(self, {"": prediction if isinstance(prediction, Prediction) else Prediction(prediction)})

    @property
    def is_gaussian(self) -> bool:
        """Whether every bin has enough entries for a chi2 or a fit."""
        return bool((self.entries >= FEWEST_ENTRIES).all())

    def require_gaussian(self) -> None:
        """Raise a UserError unless `is_gaussian`."""
        if (sparse := np.flatnonzero(self.entries < FEWEST_ENTRIES)).size:
            raise UserError(
                f"{len(sparse)} bin(s) are too sparse to be Gaussian, such as {self.labels[sparse[0]]} with "
                f"{self.entries[sparse[0]]:.1f} effective entries. Each needs {FEWEST_ENTRIES}: choose wider bins, "
                "or ask for 'merge'."
            )

    @cached_property
    def encoding(self) -> Encoding:
        """How a Poisson channel can stand for this Gaussian."""
        self.require_gaussian()
        statistical = self.statistical_covariance + self.sources["background"]
        _, order, rank, _ = linalg.lapack.dpstrf(correlation(statistical), tol=REDUNDANT)
        bins = np.sort(order[:rank] - 1)
        # The subtracted backgrounds are added back, so that they can be a sample that the luminosity scales.
        measured = self.values + self.offset
        counts = np.maximum(measured + np.maximum(self.subtracted, 0), CLEARANCE * _deviations(statistical))
        over_poisson = (self.encoded_covariance / np.sqrt(np.outer(counts, counts)))[np.ix_(bins, bins)]
        scale = max(
            DEFINITE_MARGIN / np.linalg.eigvalsh(over_poisson)[0],
            1 / POISSON_SHARE / over_poisson.diagonal().min(),
            GAUSSIAN_COUNTS / counts[bins].min(),
        )
        return Encoding(bins, float(scale), (counts - measured)[bins])

    def save(self, path: PathLike) -> None:
        """Write plain JSON, with all that `load` needs to test a new prediction."""
        spectrum_file.write(self, path)

    @classmethod
    def load(cls, path: PathLike, *, functions: Functions | None = None) -> Self:
        """Read a file from `save` or from a run. Folding events needs the `functions` again that defined its axes."""
        return spectrum_file.read(cls, path, functions or {})

    @classmethod
    def example(cls) -> Self:
        """The spectra `ht` and `lepton_pt` of the manual's ttbar measurement, to try things on."""
        with as_file(files(__package__) / "example_spectrum.json") as path:
            return cls.load(path)


def _deviations(covariance: Array) -> Array:
    # Rounding can leave a variance of 0 slightly negative.
    return np.sqrt(abs(covariance.diagonal()))
