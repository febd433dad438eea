"""A trained model, applied to chunks of events."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.errors import UserError
from pyhf_neural.events.sample import Chunk, Sample
from pyhf_neural.parallel import one_blas_thread
from pyhf_neural.reweight.arrays import in_blocks
from pyhf_neural.reweight.domain import Census, Domain, renamed
from pyhf_neural.reweight.features.table import Features
from pyhf_neural.reweight.ratio import Ratio
from pyhf_neural.reweight.slots import Reader


@dataclass(frozen=True)
class Factors:
    """Each event's factor times `scale`, or 1 for an event outside the model's selection. It is a Sample's Factor.

    `features` is None for a version 1 file. `at_truth_level` says that events may fail the selection as fakes do.
    """

    reader: Reader
    features: Features | None
    ratio: Ratio
    domain: Domain
    scale: float = 1.0
    at_truth_level: bool = False

    @property
    def expressions(self) -> list[str]:
        return [*self.reader.expressions, *filter(None, [self.domain.selection])]

    def through(self, names: Mapping[str, str]) -> "Factors":
        """The same model, reading other branches."""
        described = self.reader.model_dump()
        for spec in (collection["spec"] for collection in described["slots"]["collections"]):
            for texts in (*(value for value in spec.values() if isinstance(value, list)), *spec["extra"].values()):
                texts[:] = [renamed(text, names) for text in texts]
        described["observables"] = [renamed(text, names) for text in self.reader.observables]
        domain = replace(self.domain, selection=self.domain.selection and renamed(self.domain.selection, names))
        return replace(self, reader=Reader.parse(described), domain=domain, at_truth_level=True)

    def read(self, chunk: Chunk) -> tuple[Array, Array, Census]:
        """Which events pass the model's selection, their inputs, and their census."""
        selected = chunk.passes(self.domain.selection)
        inputs = self.reader(chunk.where(selected))
        with one_blas_thread():
            census = self.domain.census(self.reader, inputs, chunk.origin)
        return selected, inputs, census + Census(unselected=len(chunk) - len(inputs))

    def counted(self, chunk: Chunk) -> tuple[Array, Census]:
        selected, inputs, census = self.read(chunk)
        factors = np.ones(len(chunk))
        factors[selected] = self.scale * in_blocks(self.ratio.factors, inputs).astype(float)
        return factors, census

    def __call__(self, chunk: Chunk) -> Array:
        return self.counted(chunk)[0]

    def require_selection(self, sample: Sample) -> None:
        if self.domain.selection and not sample.has([self.domain.selection]):
            raise UserError(
                f"The model was trained on events with '{self.domain.selection}', and {sample} lacks the branches for "
                "that. If all its events pass, ask to 'extrapolate' (in Python, use `extrapolated()`)."
            )

    def check(self, census: Census, subject: object) -> None:
        if self.domain.process:
            self.domain.process.check(census, subject)
