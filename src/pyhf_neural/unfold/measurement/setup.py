"""What a binned and an unbinned measurement share: the samples, the prior, and the simulation to compare with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pyhf_neural.errors import UserError, about
from pyhf_neural.results.budget import LUMINOSITY
from pyhf_neural.results.varied import Background, named_backgrounds
from pyhf_neural.unfold.measurement.reference import Thinned
from pyhf_neural.unfold.measurement.shifts import DrawRequest, Variations, Varied

if TYPE_CHECKING:
    from pyhf_neural.unfold.prior import Prior
    from pyhf_neural.unfold.unfolder import Unfolder

MOST_DRAWS = 10_000
# Each sample has random numbers of its own, and uses up to this many seeds after its first.
SEEDS_PER_SAMPLE = 1000


@dataclass(frozen=True)
class Setup:
    """`subtracted` holds the backgrounds with their own, positive weights. `prior` is that of the data less those."""

    unfolder: "Unfolder"
    backgrounds: dict[str, Background]
    data: DrawRequest
    subtracted: dict[str, DrawRequest]
    prior: "Prior"
    thinned: Thinned

    @classmethod
    def of(cls, unfolder: "Unfolder", data: Any, background: Any, draws: int, seed: int, start: Any) -> Self:
        if draws % 2 or not 2 <= draws <= MOST_DRAWS:
            raise UserError(f"A measurement needs an even number of draws, between 2 and {MOST_DRAWS}, not {draws}.")
        model, backgrounds, subtracted = unfolder.model, named_backgrounds(background), {}
        unfolder.check_selection(unfolder.sample(data))
        rows = model.reco.read(unfolder.sample(data))
        summary = model.summarise(rows.values, rows.weight)
        for index, (name, each) in enumerate(backgrounds.items(), start=2):
            with about(f"Background '{name}'"):
                unfolder.check_selection(unfolder.sample(each.events))
                own = model.reco.read(unfolder.sample(each.events))
            subtracted[name] = DrawRequest(own, draws, seed + index * SEEDS_PER_SAMPLE)
            summary = summary + model.summarise(own.values, -own.weight)
        with about(unfolder.sample(data)):
            prior = model.fit_prior(summary, start=start)
        effective = float(rows.weight.sum() ** 2 / (rows.weight**2).sum())
        thinned = Thinned.of(unfolder.simulation, prior.weights, effective, seed)
        return cls(unfolder, backgrounds, DrawRequest(rows, draws, seed), subtracted, prior, thinned)

    @property
    def event_weight(self) -> float:
        """The weight of a typical data row, sum w^2 / sum |w|."""
        weight = self.data.rows.weight.astype(float)
        return float((weight**2).sum() / abs(weight).sum())

    @property
    def simulation_seed(self) -> int:
        return self.data.seed + SEEDS_PER_SAMPLE

    def varied(self, detector: Mapping[str, Any], generators: Mapping[str, Any]) -> Iterator[Varied]:
        variations = Variations(self.unfolder, self.prior.summary, self.data, self.subtracted)
        for each in variations.all(self.backgrounds, detector, generators):
            if each.name in {LUMINOSITY, "lumi"}:
                raise UserError(f"'{each.name}' is kept for the luminosity, whose uncertainty is given with its value.")
            yield each
