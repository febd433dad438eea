"""CLs, limits and significances as results: which method, what may be called observed, and what can be trusted."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.asymptotics import FEWEST_EVENTS, Asymptotics, Bands, effective_events, significances
from pyhf_neural.fitting.hypotheses import SignalTests
from pyhf_neural.fitting.optimum import settled
from pyhf_neural.fitting.prepared import PreparedWorkspace
from pyhf_neural.fitting.results import BANDS, Exclusion, Significance
from pyhf_neural.fitting.toys import ToyTests


def probability(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise UserError(f"A confidence level lies between 0 and 1, not at {confidence}.")
    return confidence


class SignalSearch:
    def __init__(self, prepared: PreparedWorkspace) -> None:
        self.prepared, problem = prepared, replace(prepared.visible, bins=prepared.fitted)
        self.tests = SignalTests(problem, prepared.required_poi(), ~prepared.blind_bins)

    def _labelled(self, on_data: float | None) -> Json:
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
            notes=doubts + missing + self.tests.notes + self.prepared.notes,
            **self._labelled(bands.on_data),
        )

    def cls(self, mu: float, toys: int | None, seed: int) -> Exclusion:
        if not 0 < mu < np.inf:
            raise UserError(f"CLs needs a positive {self.tests.name}, not {mu}.")
        bands = settled(
            lambda: (ToyTests(self.tests, toys, seed) if toys else Asymptotics(self.tests)).cls(mu), self.tests.restart
        )
        return self._exclusion(f"CLs at {self.tests.name} = {mu:g}", bands, mu, toys, None)

    def limit(self, confidence: float, toys: int | None, seed: int, *, curve: bool = True) -> Exclusion:
        level = 1 - probability(confidence)

        def work() -> tuple[Bands, Json]:
            formulas = Asymptotics(self.tests)
            bands = formulas.limit(level)
            if toys:
                generated = ToyTests(self.tests, toys, seed)
                return generated.limit(level, bands), generated.curve()
            return bands, formulas.curve(bands) if curve else {}

        bands, scan = settled(work, self.tests.restart)
        scan = {"poi": self.tests.name, "level": level} | scan
        if self.prepared.kind != "observed":
            scan |= {"observed": None, "injected": scan.get("observed")}
        title = f"Upper limit on {self.tests.name} at {100 * confidence:g}% CL"
        return self._exclusion(title, bands, bands.expected[2], toys, scan)

    def significance(self) -> Significance:
        on_data, expected = settled(lambda: significances(self.tests), self.tests.restart)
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
            notes=doubts + self.tests.notes + self.prepared.notes,
            **labelled,
        )
