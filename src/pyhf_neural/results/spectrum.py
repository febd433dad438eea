"""Unfolded spectra with their covariance. docs/likelihood.md derives what is here."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import hist
import numpy as np
from scipy import linalg, sparse

from pyhf_neural.aliases import Array, Json, PathLike
from pyhf_neural.config.objects import ObjectSpec
from pyhf_neural.config.unfolding import FOUR_VECTOR, Feature, UnfolderSettings
from pyhf_neural.covariance import correlation
from pyhf_neural.display import Shown, Table
from pyhf_neural.errors import UserError, reading, unknown
from pyhf_neural.events.histograms import make_axis, variances
from pyhf_neural.events.jets import Side
from pyhf_neural.events.sample import as_sample
from pyhf_neural.results.response import Response
from pyhf_neural.storage import check_stamp, read_json, stamp, write_json

FEWEST_ENTRIES = 20
REDUNDANT = 1e-3


class Folded(NamedTuple):
    """A prediction passed through A, the covariance from its own finite size, and its plain truth-level spectrum."""

    values: Array
    covariance: Array
    truth: Array


class Encoding(NamedTuple):
    """A channel observes scale * (values + offset + pedestal) in the spectrum's `bins`."""

    bins: Array
    scale: float
    pedestal: Array


@dataclass(frozen=True, repr=False)
class Spectrum(Shown):
    """The bins of all `responses` in turn.

    `sources` splits the covariance, and each of `shifts` is one detector variation. A fit compares
    `values + offset` with predictions from `fold`; the offset cancels the bias that comes from estimating the
    covariance on the data. `entries` is each bin's effective count, and `reco` its detector-level yield.
    """

    responses: dict[str, Response]
    values: Array
    sources: dict[str, Array]
    shifts: dict[str, Array]
    offset: Array
    entries: Array
    reco: Array
    settings: UnfolderSettings
    tree: str | None = None
    notes: list[str] = field(default_factory=list)
    provenance: Json = field(default_factory=dict)
    is_normalised: bool = False

    @property
    def by_source(self) -> dict[str, Array]:
        return self.sources | {f"detector: {name}": np.outer(shift, shift) for name, shift in self.shifts.items()}

    @property
    def covariance(self) -> Array:
        """The covariance of `values` as an estimate of the true spectrum."""
        return np.sum(list(self.by_source.values()), axis=0)

    @property
    def fit_covariance(self) -> Array:
        """The covariance of `values` about a folded prediction. The prior's pull is in both, and cancels."""
        return sum((np.outer(shift, shift) for shift in self.shifts.values()), self.encoded_covariance)

    @property
    def encoded_covariance(self) -> Array:
        """`fit_covariance` without the detector variations, which a channel keeps as named parameters."""
        return np.sum([part for name, part in self.sources.items() if name != "prior"], axis=0)

    @property
    def uncertainties(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlation(self) -> Array:
        return correlation(self.covariance)

    @property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *(response.observable.size for response in self.responses.values())]).tolist()
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.responses)}

    @property
    def labels(self) -> list[str]:
        return [
            ", ".join(
                f"{axis.edges[i]:.4g} < {axis.expression} < {axis.edges[i + 1]:.4g}"
                for axis, i in zip(r.observable.axes, index, strict=True)
            )
            for r in self.responses.values()
            for index in np.ndindex(r.observable.shape)
        ]

    def _name(self, name: str | None) -> str:
        if name is not None and name not in self.responses:
            raise unknown("spectrum", name, self.responses)
        return name or next(iter(self.responses))

    def hist(self, name: str | None = None) -> hist.Hist:
        """One spectrum, by default the first, with the covariance's diagonal as variances."""
        observable, part = self.responses[self._name(name)].observable, self.slices[self._name(name)]
        histogram = hist.Hist(*(make_axis(*axis) for axis in observable.axes), storage=hist.storage.Weight())
        histogram[...] = np.column_stack([self.values, self.covariance.diagonal()])[part].reshape(*observable.shape, 2)
        return histogram

    def truth_axis(self, name: str | None = None) -> Any:
        """The axis on which to fill a prediction that is given as a histogram."""
        return make_axis(*self.responses[self._name(name)].cells.fine[0])

    def normalised(self) -> Self:
        """Each spectrum divided by its own total."""
        totals = np.concatenate([[self.values[part].sum()] * (part.stop - part.start) for part in self.slices.values()])
        same = linalg.block_diag(*(np.ones((r.observable.size,) * 2) for r in self.responses.values()))
        jacobian = (np.eye(len(totals)) - same * (self.values / totals)[:, None]) / totals[:, None]
        return replace(
            self,
            values=self.values / totals,
            sources={name: jacobian @ part @ jacobian.T for name, part in self.sources.items()},
            shifts={name: jacobian @ shift for name, shift in self.shifts.items()},
            reco=self.reco / (same @ self.reco),
            is_normalised=True,
        )

    def table(self) -> Table:
        rows = zip(self.labels, self.values, self.uncertainties, self.reco, strict=True)
        return Table("Unfolded spectrum", ["bin", "value", "uncertainty", "reco"], list(rows))

    def fold(self, prediction: Any) -> Folded:
        """Pass a truth-level prediction through A: events, which is more precise, or a histogram on `truth_axis`."""
        if self.is_normalised:
            raise UserError("Fit the spectrum before normalising it, with a normfactor on the prediction.")
        responses = list(self.responses.values())
        if hasattr(prediction, "axes") and not hasattr(prediction, "columns"):
            if len(responses) > 1:
                raise UserError("For several spectra, give the prediction as truth-level events.")
            variances(prediction)
            rebinning = responses[0].rebinning(prediction)
            matrix, values = responses[0].marginal @ rebinning, prediction.values(flow=True)
            truth = responses[0].membership @ rebinning @ values
            return Folded(matrix @ values, (matrix * prediction.variances(flow=True)) @ matrix.T, truth)
        jets = self._truth(prediction)
        events, names = jets.event[-1] + 1, list(self.settings.kinds)
        event_weight = jets.weight[np.searchsorted(jets.event, np.arange(events))]
        parts = [
            r.cells.counts(jets.values, names, jets.event, events, event_weight if r.cells.per_event else jets.weight)
            for r in responses
        ]
        cells = [part.sum(axis=0).reshape(r.cells.shape).sum(axis=1) for part, r in zip(parts, responses, strict=True)]
        for name, response, each in zip(self.responses, responses, cells, strict=True):
            blind = response.membership.any(axis=0) & (response.truth.sum(axis=1) == 0)
            if abs(each[blind]).sum() > 0.01 * abs(response.membership @ each).sum():
                raise UserError(f"The prediction reaches a part of '{name}' where the unfolder has no simulation.")
        counts = sparse.hstack(parts, format="csr")
        matrix = linalg.block_diag(*(r.matrix.reshape(len(r.matrix), -1) for r in responses))
        truth = np.concatenate([r.membership @ each for r, each in zip(responses, cells, strict=True)])
        return Folded(matrix @ counts.sum(axis=0), matrix @ ((counts.T @ counts) @ matrix.T), truth)

    def _truth(self, events: Any) -> Any:
        """Truth objects from the training's branches or, failing those, from branches named like the features."""
        sample, settings = as_sample(events, tree=self.tree), self.settings
        if not sample.has(Side(settings, "truth").expressions) and sample.has(settings.kinds):
            features = {
                name: Feature(truth=name, reco=name, kind=feature.kind) for name, feature in settings.features.items()
            }
            settings = settings.model_copy(
                update={"features": features, "truth": ObjectSpec.parse({name: name for name in FOUR_VECTOR})}
            )
        return Side(settings, "truth").read(sample)

    @cached_property
    def encoding(self) -> Encoding:
        """How a Poisson channel can stand for this Gaussian."""
        if (sparse_bins := np.flatnonzero(self.entries < FEWEST_ENTRIES)).size:
            first = sparse_bins[0]
            raise UserError(
                f"{len(sparse_bins)} bin(s) are too sparse to be Gaussian, such as {self.labels[first]} with "
                f"{self.entries[first]:.1f} effective entries. Each needs {FEWEST_ENTRIES}: use wider bins."
            )
        statistical = self.sources["data"] + self.sources["sampling"] + self.sources["background"]
        width = np.sqrt(np.diagonal(statistical))
        _, order, rank, _ = linalg.lapack.dpstrf(correlation(statistical), tol=REDUNDANT)
        bins = np.sort(order[:rank] - 1)
        counts = np.maximum(self.values + self.offset, 4 * width)
        ratio = (self.encoded_covariance / np.sqrt(np.outer(counts, counts)))[np.ix_(bins, bins)]
        # Positive definite; the Poisson term a small share of each variance; and enough counts to be Gaussian.
        scale = max(1.3 / np.linalg.eigvalsh(ratio)[0], 15 / ratio.diagonal().min(), 2000 / counts[bins].min())
        return Encoding(bins, float(scale), (counts - self.values - self.offset)[bins])

    def save(self, path: PathLike) -> None:
        """Write plain JSON, with all that `load` needs to test a new prediction."""
        content = stamp("spectrum") | {name: getattr(self, name) for name in self.__dataclass_fields__}
        content |= {
            "responses": {name: r.to_json() for name, r in self.responses.items()},
            "settings": self.settings.model_dump(),
        }
        if not self.is_normalised and (self.entries >= FEWEST_ENTRIES).all():
            content["encoding"] = self.encoding._asdict()
        write_json(path, content, indent=None)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        content = read_json(path)
        check_stamp(content, "spectrum", path)
        with reading(path):
            content |= {name: np.array(content[name]) for name in ("values", "offset", "entries", "reco")}
            content |= {
                key: {name: np.array(each) for name, each in content[key].items()} for key in ("sources", "shifts")
            }
            content["responses"] = {name: Response.from_json(each) for name, each in content["responses"].items()}
            content["settings"] = UnfolderSettings.parse(content["settings"])
            return cls(**{name: content[name] for name in cls.__dataclass_fields__})
