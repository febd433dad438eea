"""CLs, limits and significances as results: which method, what may be called observed, and what can be trusted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtr

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.asymptotics import FEWEST_EVENTS, Asymptotics, Bands, effective_events, significances
from pyhf_neural.fitting.hypotheses import SignalTests
from pyhf_neural.fitting.optimum import Answer, settled
from pyhf_neural.fitting.prepared import PreparedWorkspace
from pyhf_neural.fitting.results import BANDS, Exclusion, Significance
from pyhf_neural.fitting.toys import ToyTests


def probability(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise UserError(f"A confidence level lies between 0 and 1, not at {confidence}.")
    return confidence


class SignalSearch:
    """`tests` gives the expected results, from real data alone. `on_data` gives those of the data, if none are blind.

    They are one and the same unless there are Asimov data, whose signal must not pull the expected background.
    """

    def __init__(self, prepared: PreparedWorkspace) -> None:
        self.prepared, problem, poi = prepared, replace(prepared.visible, bins=prepared.fitted), prepared.required_poi()
        self.tests = self.on_data = SignalTests(problem, poi, ~prepared.model.bins_of(prepared.made_up))
        if not self.tests.has_data and not (prepared.blind_bins & prepared.fitted).any():
            self.on_data = SignalTests(problem, poi, prepared.fitted)

    def _each(self, work: Callable[[SignalTests], Answer]) -> tuple[Answer, Answer]:
        """The work's result for the data, and for the expectation."""
        expected = settled(partial(work, self.tests), self.tests.restart)
        if self.on_data is self.tests:
            return expected, expected
        return settled(partial(work, self.on_data), self.on_data.restart), expected

    def _labelled(self, on_data: object) -> Json:
        """Only a result on data that are all real is an observed one."""
        real = self.prepared.kind == "observed"
        return {
            "observed": on_data if real else None,
            "injected": None if real else on_data,
            "kind": self.prepared.kind,
        }

    def _doubts(self, events: float, advice: str) -> list[str]:
        text = f"The result rests on about {events:.2g} events, too few to trust the asymptotic formulas. {advice}"
        return [text] * (events < FEWEST_EVENTS)

    def _exclusion(self, title: str, bands: Bands, mu: float, toys: int | None, scan: Json | None) -> Exclusion:
        doubts = [] if toys else self._doubts(effective_events(*self.tests.expected_signal(mu)), "Use toys.")
        missing = [
            f"The {band} band has no limit." for band, x in zip(BANDS, bands.expected, strict=True) if np.isinf(x)
        ]
        return Exclusion(
            title,
            expected=bands.expected,
            scan=scan,
            method="toys" if toys else "asymptotic",
            reliable=not doubts,
            notes=doubts + missing + self.on_data.notes + self.prepared.notes,
            **self._labelled(bands.on_data),
        )

    def cls(self, mu: float, toys: int | None, seed: int) -> Exclusion:
        if not 0 < mu < np.inf:
            raise UserError(f"CLs needs a positive {self.tests.name}, not {mu}.")
        on_data, expected = self._each(
            lambda tests: (ToyTests(tests, toys, seed) if toys else Asymptotics(tests)).cls(mu)
        )
        return self._exclusion(f"CLs at {self.tests.name} = {mu:g}", Bands(on_data[0], expected[1]), mu, toys, None)

    def limit(self, confidence: float, toys: int | None, seed: int, *, curve: bool = True) -> Exclusion:
        level = 1 - probability(confidence)

        def work(tests: SignalTests) -> tuple[Bands, Asymptotics | ToyTests]:
            formulas = Asymptotics(tests)
            bands = formulas.limit(level)
            if toys:
                generated = ToyTests(tests, toys, seed)
                return generated.limit(level, bands), generated
            return bands, formulas

        (on_data, data_method), (expected, method) = self._each(work)
        bands, scan = Bands(on_data.on_data, expected.expected), None
        if curve:
            values = np.union1d(method.values_around(bands), data_method.values_around(bands))
            curves = settled(partial(method.curves, values), self.tests.restart)
            of_data = (
                curves if data_method is method else settled(partial(data_method.curves, values), self.on_data.restart)
            )
            scan = {"poi": self.tests.name, "level": level, "values": values.tolist(), "expected": curves[1].tolist()}
            labelled = self._labelled(None if of_data[0] is None else of_data[0].tolist())
            scan |= {key: labelled[key] for key in ("observed", "injected")}
        title = f"Upper limit on {self.tests.name} at {100 * confidence:g}% CL"
        return self._exclusion(title, bands, bands.expected[2], toys, scan)

    def significance(self) -> Significance:
        (on_data, _), (_, expected) = self._each(significances)
        background, signal = self.tests.expected_signal(1.0)
        # The p-value is a tail of the background alone.
        doubts = self._doubts(effective_events(background, signal, with_signal=False), "Check it with toys.")
        labelled = self._labelled(on_data)
        p_value = None if labelled["observed"] is None else float(ndtr(-labelled["observed"]))
        return Significance(
            p_value,
            expected_p_value=float(ndtr(-expected)),
            expected=expected,
            reliable=not doubts,
            notes=doubts + self.on_data.notes + self.prepared.notes,
            **labelled,
        )
