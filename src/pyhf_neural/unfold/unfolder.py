"""The Unfolder: train, save, load and apply."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import add
from pathlib import PurePosixPath
from typing import Any, Self

import awkward as ak
import numpy as np

from pyhf_neural.aliases import PathLike
from pyhf_neural.config.objects import Layout, layout_of
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.errors import UserError, about
from pyhf_neural.events import expressions
from pyhf_neural.events.rows import Rows
from pyhf_neural.events.sample import Sample, as_sample
from pyhf_neural.events.sides import for_training
from pyhf_neural.learning.modelfile import load_model, save_model
from pyhf_neural.learning.training import isolated
from pyhf_neural.parallel import portable
from pyhf_neural.unfold.closure import Gap, check_closure
from pyhf_neural.unfold.measurement import measure, write_unbinned
from pyhf_neural.unfold.model import Model
from pyhf_neural.unfold.objects.loading import load_objects, load_version_1
from pyhf_neural.unfold.objects.training import learn_objects
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.table import Simulation
from pyhf_neural.unfold.whole.model import learn_events, load_events

log = logging.getLogger(__name__)

MAX_DRAWS = 10_000
NUMBERS_IN_MEMORY = 16_000_000


@dataclass(frozen=True)
class Trained:
    """A model, and what is remembered of its training. `cut` is the one that all training samples shared."""

    model: Model
    layout: Layout
    cut: str | None
    processes: list[str]
    loss: list[float]
    closure: dict[str, Gap]


class Unfolder:
    """A conditional diffusion model of truth given reco, for whole events or for single objects.

    Parameters
    ----------
    layout : str, optional
        "delphes", "nanoaod" or "physlite", which names the tree, the weight and the branches.
    seed : int
        The same seed gives the same model.
    **settings
        The training keys of an analysis file's `unfolding` section. `collections` and `selection` make a model of
        whole events. Without them each object is unfolded on its own, from the branches `truth_pt`, `reco_pt` and so
        on, or from `features`. Momenta are in GeV.

    Examples
    --------
    >>> import numpy as np
    >>> import pyhf_neural as pn
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(0, 1, 5000)
    >>> simulation = {"true_x": x, "reco_x": x + rng.normal(0, 0.5, 5000)}
    >>> unfolder = pn.Unfolder(features={"x": {"truth": "true_x", "reco": "reco_x"}}, steps=100).fit(simulation)
    >>> draws = unfolder.unfold({"reco_x": rng.normal(0.5, 1.1, 1000)})
    >>> len(draws["x"]), round(draws["weight"].sum())
    (8000, 1000)
    """

    def __init__(self, *, layout: str | None = None, seed: int = 0, **settings: Any) -> None:
        self.seed, self._layout = seed, layout_of(layout)
        self._asked = UnfolderSettings.parse(settings)
        self._trained: Trained | None = None

    def __repr__(self) -> str:
        settings = self.settings
        state = f"trained on {len(self.simulation):,} {self.model.reco.unit}s" if self._trained else "untrained"
        if settings.whole_events:
            return f"Unfolder(whole events with {', '.join([*settings.collections, *settings.features])}; {state})"
        return f"Unfolder({', '.join(settings.kinds)}; {settings.preset} preset; {state})"

    @property
    def _state(self) -> Trained:
        if self._trained is None:
            raise UserError("This Unfolder is not trained. Call fit(), or use Unfolder.load().")
        return self._trained

    @property
    def settings(self) -> UnfolderSettings:
        """As they were given or, after the training, with every branch named."""
        return self._trained.model.settings if self._trained else self._asked

    @property
    def model(self) -> Model:
        """The trained model, which works on arrays of rows."""
        return self._state.model

    @property
    def simulation(self) -> Simulation:
        """The table of simulated objects or events that the model was trained on."""
        return self.model.simulation

    @property
    def processes(self) -> list[str]:
        """The training samples' names."""
        return self._state.processes

    @property
    def loss(self) -> list[float]:
        """The diffusion's mean loss in each tenth of its training."""
        return self._state.loss

    @property
    def closure(self) -> dict[str, Gap]:
        """For the yield and for each feature's worst bin, unfolded over true held-out simulation, less 1."""
        return self._state.closure

    @property
    def layout(self) -> Layout:
        """The tree and the weight that files are read with, unless they say otherwise."""
        return self._trained.layout if self._trained else self._layout

    @property
    def tree(self) -> str | None:
        return self.layout.tree

    @property
    def weight(self) -> str | None:
        return self.layout.weight

    def sample(self, events: Any, *, tree: str | None = None, weight: str | None = None) -> Sample:
        """Files or arrays in the training's layout. Recorded data have no generator weight, and count once each."""
        return as_sample(events, layout=self.layout, tree=tree, weight=weight)

    @isolated()
    def fit(self, *processes: Any) -> Self:
        """Train on simulation that has both levels, and check the result on a tenth of it that is held out.

        Parameters
        ----------
        *processes : files, arrays or Sample
            One for each simulated process. Each counts by its effective size, not by its cross-section.

        Raises
        ------
        UserError
            If the held-out simulation's yield, or one of its features, does not close.
        """
        if not processes:
            raise UserError("Training needs at least one process.")
        samples = [as_sample(process, layout=self._layout) for process in processes]
        settings = for_training(self._asked, self._layout, samples[0])
        model, loss = (learn_events if settings.whole_events else learn_objects)(samples, settings, self.seed)
        closure, cuts = check_closure(model, self.seed), {sample.cut for sample in samples}
        weights = [part.weight for sample in samples for part in sample.parts if part.weight != "1"]
        layout = Layout(tree=samples[0].tree or self._layout.tree, weight=next(iter(weights), None))
        cut = cuts.pop() if len(cuts) == 1 else None
        self._trained = Trained(model, layout, cut, _names(samples), loss, closure)
        return self

    def save(self, path: PathLike) -> None:
        """Write the model, with its simulation, as one safetensors file."""
        header, parts = self.model.stored()
        header |= {"settings": self.settings.model_dump(), "cut": self._state.cut}
        header |= {name: getattr(self, name) for name in ("seed", "tree", "weight", "processes", "loss", "closure")}
        table = {field.name: getattr(self.simulation, field.name) for field in fields(Simulation)}
        save_model(path, "unfolder", header, parts | {"simulation": table})

    @classmethod
    @isolated()
    def load(cls, path: PathLike) -> Self:
        """Open a saved model. No code in the file is run."""
        header, parts = load_model(path, "unfolder")
        unfolder = cls(seed=header["seed"], **header["settings"])
        settings, layout = unfolder.settings, Layout(tree=header["tree"], weight=header["weight"])
        if header["format_version"] == 1:
            model: Model = load_version_1(settings, header, parts)
            names = [f"process {index + 1}" for index in range(model.simulation.process.max() + 1)]
            header |= {"cut": None, "processes": names, "closure": {}}
        else:
            loader = load_events if settings.whole_events else load_objects
            model = loader(settings, Simulation(**parts["simulation"]), header, parts)
        closure = {name: Gap(*gap) for name, gap in header["closure"].items()}
        unfolder._trained = Trained(model, layout, header["cut"], header["processes"], header["loss"], closure)
        return unfolder

    def check_selection(self, sample: Sample) -> None:
        """A sample's own cut is its author's choice. Without one, it must pass the training's, if that is on reco."""
        cut = self._state.cut
        if cut is None or sample.cut or not sample.has([cut]):
            return
        truth = [text for text in self.model.truth.expressions if sample.has([text])]
        reads = [expressions.branches(text, sample.branches, str(sample)) for text in (cut, *truth)]
        if any(reads[0] & branches for branches in reads[1:]):
            return
        if failing := round(len(sample) - sample.unweighted().selected(cut).total()):
            raise UserError(
                f"The unfolder was trained on events that pass the cut '{cut}', but {failing:,} entries of {sample} "
                "fail it. Give the data that cut too, or the cut '1' to unfold them all."
            )

    def condition(self, data: Any, *, background: Sequence[Any] = ()) -> Prior:
        """Fit the prior to a whole data set.

        Parameters
        ----------
        data : files, arrays or Sample
            Only their reco branches are read.
        background : sequence of files, arrays or Sample
            Simulated backgrounds, normalised to the data, to subtract.

        Returns
        -------
        Prior
            For the `conditioning` of `unfold`. Its `concerns` say how the data are unlike the training.
        """
        sample, job = self.sample(data), partial(_summary, self.model)
        parts: list[Summary] = []
        for each in (sample, *(self.sample(events).scaled(-1) for events in background)):
            self.check_selection(each)
            parts += self.model.reco.stream(each, job, label="Summarising")
        if not sum(part.count for part in parts):
            raise self.model.reco.nothing_in(sample)
        with about(sample):
            prior = self.model.fit_prior(reduce(add, parts))
            self.model.check_data(prior)
        for concern in prior.concerns:
            log.warning("%s: %s", sample, concern)
        return prior

    def chunks(
        self,
        data: Any,
        *,
        background: Sequence[Any] = (),
        draws: int = 8,
        seed: int = 0,
        conditioning: Prior | None = None,
    ) -> Iterator[dict[str, Any]]:
        """As `unfold`, but piece by piece, for data that don't fit in memory."""
        if not 1 <= draws <= MAX_DRAWS:
            raise UserError(f"The number of draws must be between 1 and {MAX_DRAWS}, not {draws}.")
        prior = conditioning or self.condition(data, background=background)
        for index, events in enumerate([data, *background]):
            sample = self.sample(events).scaled(-1) if index else self.sample(events)
            job = partial(_unfolded, self.model, prior, draws, seed + index, bool(index))
            for parts in self.model.reco.stream(sample, portable(job), label="Unfolding"):
                yield from parts

    def unfold(
        self,
        data: Any,
        *,
        background: Sequence[Any] = (),
        draws: int = 8,
        seed: int = 0,
        conditioning: Prior | None = None,
    ) -> dict[str, Any]:
        """Draw truth-level objects or events for the data. Always use the draws with their weights.

        Parameters
        ----------
        data : files, arrays or Sample
            Rows that fail the reco cuts or the reco selection are skipped.
        background : sequence of files, arrays or Sample
            Their draws follow the data's, with the weights negated and an `entry` of -1.
        draws : int
            The number of draws for each object or event.
        seed : int
            The same seed gives the same draws.
        conditioning : Prior, optional
            From `condition`, when these data are only a part of the data set.

        Returns
        -------
        dict of arrays
            One row for each draw: `entry`, `weight`, and the features or the truth branches. The weights add up to
            the truth-level yield. A drawn event that fails the truth selection has a weight of 0.
        """
        parts = list(self.chunks(data, background=background, draws=draws, seed=seed, conditioning=conditioning))
        if not parts:
            raise self.model.reco.nothing_in(self.sample(data))
        return {
            name: (ak.concatenate if isinstance(first, ak.Array) else np.concatenate)([part[name] for part in parts])
            for name, first in parts[0].items()
        }

    spectrum = measure
    unbinned = write_unbinned


def _names(samples: Sequence[Sample]) -> list[str]:
    """Each sample's first file name, without its folder. Arrays and repeated names get their place in the list."""
    stems = [PurePosixPath(str(sample.files[0])).stem if sample.files else "process" for sample in samples]
    return [stem if stems.count(stem) == 1 else f"{stem} {place}" for place, stem in enumerate(stems, start=1)]


def _summary(model: Model, rows: Rows) -> Summary:
    return model.summarise(rows.values, rows.weight)


def _unfolded(
    model: Model, prior: Prior, draws: int, seed: int, subtracted: bool, found: Rows
) -> Iterator[dict[str, Any]]:
    step = max(1, NUMBERS_IN_MEMORY // (draws * (16 + model.simulation.truth.shape[1])))
    for start in range(0, len(found), step):
        rows = found[start : start + step]
        drawn = model.draw(rows.values, rows.key, draws, seed, prior)
        weight = rows.weight[:, None] * model.weigh(drawn, prior)
        if not (sound := np.isfinite(weight).all(axis=1) & np.isfinite(drawn.values).all(axis=(1, 2))).all():
            raise UserError(f"Entry {rows.entry[np.argmin(sound)]} is too far from the training to be unfolded.")
        yield {
            "entry": np.repeat(np.full(len(rows), -1) if subtracted else rows.entry, draws),
            "weight": weight.ravel(),
            **model.truth.columns(drawn.values.reshape(len(rows) * draws, -1)),
        }
