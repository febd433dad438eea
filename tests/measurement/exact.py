"""An unfolder with no network, for which everything is known in closed form.

The truth x is a unit Gaussian, and the detector adds a Gaussian of width RESOLUTION. It misses 1 - EFFICIENCY of the
true rows, and adds FAKES fakes for each. The prior is exp(theta_0 + theta_1 x), fitted to the data's count and mean.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import hist
import numpy as np
from scipy.special import ndtr, ndtri

import pyhf_neural as pn
from pyhf_neural.config.objects import Layout
from pyhf_neural.config.unfolding import UnfolderSettings
from pyhf_neural.unfold.model import Draws, Model
from pyhf_neural.unfold.noise import uniforms
from pyhf_neural.unfold.prior import Prior, Summary
from pyhf_neural.unfold.table import Simulation, pooled
from pyhf_neural.unfold.unfolder import Trained

RESOLUTION, EFFICIENCY, FAKES = 0.5, 0.8, 0.1
GAIN = 1 / (1 + RESOLUTION**2)
EDGES = np.array([-2.0, -1.0, -0.3, 0.3, 1.0, 2.0])
AXIS = hist.axis.Variable(EDGES, name="x")
LABELLED = hist.axis.Variable(EDGES, name="x", label="$x$ [GeV]")
SIZE = hist.axis.Variable([0, 0.5, 1.2, 2.5], name="abs(x)")
SETTINGS = UnfolderSettings.parse({"features": {"x": {"truth": "true_x", "reco": "reco_x"}}})
# The prior has one more direction, cos(WAVE x), which is far finer than the resolution.
WAVE = 9.0


def events(size, rng, mean=0.0, *, width=1.0, resolution=RESOLUTION, offset=0.0):
    """`size` true rows. `hidden_x` is what a fake would have had for its truth."""
    x = rng.normal(mean, width, round(size * (1 + FAKES)))
    true, seen = np.arange(len(x)) < size, rng.random(len(x)) < EFFICIENCY
    reco = x + rng.normal(offset, resolution, len(x))
    return {"true_x": np.where(true, x, np.nan), "reco_x": np.where(seen | ~true, reco, np.nan), "hidden_x": x}


def joined(*samples):
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def shares(mean=0.0, width=1.0, edges=EDGES):
    return np.diff(ndtr((np.asarray(edges) - mean) / width))


def table_of(columns, weight=1.0):
    true, reco, hidden = (np.asarray(columns[name], dtype=np.float32) for name in ("true_x", "reco_x", "hidden_x"))
    values = hidden[:, None], np.nan_to_num(reco)[:, None]
    return Simulation.of(*values, ~np.isnan(true), ~np.isnan(reco), np.ones(len(true)) * weight, np.arange(len(true)))


@dataclass(frozen=True)
class Mean(Summary):
    first: float


@dataclass(frozen=True)
class Tilt(Prior):
    summary: Mean
    table: Simulation
    theta: np.ndarray
    jacobian: np.ndarray
    unresolved: float
    chi2: float = 0.0
    ndf: float = 1.0

    @cached_property
    def weights(self):
        return self.table.weight * self.factors(self.table)

    def factors(self, table):
        return np.exp(self.theta[0] + self.theta[1] * table.truth[:, 0].astype(float))

    def directions(self, table):
        x = table.truth[:, 0]
        return np.column_stack([np.ones_like(x), x, np.cos(WAVE * x)])

    def influence(self, reco):
        moments = np.column_stack([np.ones(len(reco)), reco[:, 0]])
        return np.column_stack([moments @ np.linalg.inv(self.jacobian).T, np.zeros(len(reco))])

    @property
    def open(self):
        return np.diag([0, 0, self.unresolved**2])


@dataclass(frozen=True)
class Exact(Model):
    """`flaw` moves every draw, and `stands_for` is the true rows per reco row. With `memory`, a simulated row that
    was not held out draws its own truth. `misfit` is the prior's chi2 per event."""

    simulation: Simulation
    flaw: float = 0.0
    stands_for: float = 1 / (EFFICIENCY + FAKES)
    unresolved: float = 0.0
    memory: bool = False
    misfit: float = 0.0
    settings = SETTINGS
    block = (100_000, 1_000_000)

    def read_simulation(self, sample):
        names = ["true_x", "reco_x", "hidden_x"]
        parts = list(sample.map(lambda chunk: ({n: chunk.raw(n) for n in names}, chunk.weight), names, label=""))
        return table_of(joined(*(part[0] for part in parts)), np.concatenate([part[1] for part in parts]))

    def summarise(self, reco, weight):
        return Mean(*Mean.sums(weight, np.zeros(len(weight), dtype=bool)), float(weight.astype(float) @ reco[:, 0]))

    def _fit_prior(self, summary, table, start):
        seen = table[table.passes_reco]
        truth, reco = (np.column_stack([np.ones(len(seen)), each[:, 0]]) for each in (seen.truth, seen.reco))
        theta = np.array([np.log(summary.total / seen.weight.sum()), 0.0])
        for _ in range(12):
            weighted = reco.T * (seen.weight * np.exp(truth @ theta))
            theta = theta + np.linalg.solve(weighted @ truth, [summary.total, summary.first] - weighted.sum(axis=1))
        return Tilt(summary, table, theta, weighted @ truth, self.unresolved, self.misfit * summary.effective)

    def _draw(self, reco, keys, draws, seed, prior):
        centre = GAIN * reco + (1 - GAIN) * prior.theta[1] + self.flaw
        values = centre + np.sqrt(1 - GAIN) * ndtri(uniforms(keys, draws, seed))
        if self.memory:
            known = self.simulation[self.simulation.passes_reco & ~self.simulation.held_out]
            order = np.argsort(known.reco[:, 0])
            nearest = order[np.searchsorted(known.reco[order, 0], reco[:, 0]).clip(max=len(order) - 1)]
            values = np.where(known.reco[nearest] == reco, known.truth[nearest] - self.flaw, values)
        ones = np.ones(values.shape)
        return Draws(values[..., None].astype(np.float32), ones > 0, self.stands_for * ones)

    def weigh(self, drawn, prior):
        return drawn.gain / drawn.gain.shape[1]

    def checked(self, truth):
        return {"x": truth[:, 0]}

    def stored(self):
        raise NotImplementedError


def unfolder(*processes, **options):
    names = [f"process {index}" for index in range(len(processes))]
    table = pooled([table_of(each) for each in processes], names, 0)
    result = pn.Unfolder(features=SETTINGS.model_dump()["features"])
    result._trained = Trained(Exact(table, **options), Layout(), None, names, [], {})
    return result


def changed(original, **options):
    result = pn.Unfolder(features=SETTINGS.model_dump()["features"])
    result._trained = replace(original._trained, model=replace(original.model, **options))
    return result
