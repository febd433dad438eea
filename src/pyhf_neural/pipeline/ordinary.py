"""Ordinary systematics: which histograms they need, and the variations that those become."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.ordinary import OrdinarySystematic
from pyhf_neural.config.reweighting import Effect
from pyhf_neural.errors import UserError, about
from pyhf_neural.pipeline import inputs
from pyhf_neural.pipeline.filling import Fill, Filled, Job
from pyhf_neural.results.variation import Variation
from pyhf_neural.storage import file_name
from pyhf_neural.workspace.modifiers import Injection
from pyhf_neural.workspace.shaping import principal_shifts, smoothed, symmetrised

# No variation of weights or of the generator triples a whole sample. Beyond that, a normalisation is missing.
LARGEST_RATIO = 3


class Members(NamedTuple):
    """One sample in one region: its nominal yields, and a row for each side or member of a systematic."""

    sample: str
    region: str
    nominal: Array
    varied: Array


def named_samples(analysis: Analysis, name: str) -> list[str]:
    return analysis.ordinary[name].samples or [key for key, each in analysis.samples.items() if not each.data_driven]


def varied_samples(analysis: Analysis, name: str) -> list[str]:
    systematic = analysis.ordinary[name]
    acts = {each: inputs.binnings(analysis, each, systematic.regions) for each in named_samples(analysis, name)}
    idle = [each for each in systematic.samples if not acts[each]]
    if idle or not any(acts.values()):
        raise UserError(
            f"Systematic '{name}' acts in no region of {repr(idle[0]) if idle else 'any sample'}. "
            "It needs the sample's files, and each region's observable and bins."
        )
    return [each for each in acts if acts[each]]


def step_of(name: str, sample: str) -> str:
    return f"systematic '{name}' on '{sample}'"


def job(analysis: Analysis, name: str, sample: str) -> Job:
    systematic, config = analysis.ordinary[name], analysis.samples[sample]
    regions = inputs.binnings(analysis, sample, systematic.regions)
    with about(f"Systematic '{name}' on '{sample}'"):
        if weights := systematic.weight_set:
            events = inputs.simulated(analysis, config)
            fills = [Fill(events.changed(weight="1") if weights.weights else events, regions, weights)]
        else:
            sides = systematic.sides.values()
            fills = [Fill(inputs.varied(analysis, config, side, name=sample), regions) for side in sides]
    return Job(step_of(name, sample), f"systematic.{file_name(name)}.{file_name(sample)}", fills)


def _rescaled(varied: Array, totals: Array, wanted: float) -> Array:
    """Each member scaled by wanted / total."""
    if not (varied.any() or wanted):
        return varied
    if wanted <= 0 or (totals <= 0).any():
        raise UserError("its total is not positive, so the change of the total can't be left out.")
    return varied * (wanted / totals)[:, None]


def _check_totals(systematic: OrdinarySystematic, sample: str, nominal: float, totals: Array) -> None:
    sides = systematic.sides.values()
    by_branch = any(side.weight or side.is_other_sample or re.search("[A-Za-z]", side.factor or "") for side in sides)
    if systematic.effect == "full" and (by_branch or systematic.weight_set) and nominal > 0:
        for ratio in (ratio for ratio in totals / nominal if not 1 / LARGEST_RATIO < ratio < LARGEST_RATIO):
            raise UserError(
                f"it multiplies the total of '{sample}' by {ratio:.3g}. A 'weight' must hold the generator weight too, "
                "a 'factor' must not, and other files need their normalisation. To ignore totals, set 'effect'."
            )


def _members(systematic: OrdinarySystematic, sample: str, nominal: Filled, sides: list[Filled]) -> Iterator[Members]:
    totals = np.concatenate([side.totals for side in sides])
    _check_totals(systematic, sample, nominal.totals[0], totals)
    for region in sides[0].yields:
        centre, varied = nominal.yields[region][0], np.concatenate([side.yields[region] for side in sides])
        if not (centre.any() or varied.any()):
            continue
        with about(f"Sample '{sample}' in region '{region}'"):
            if systematic.effect == "acceptance":
                varied = _rescaled(varied, totals, nominal.totals[0])
            elif systematic.effect == "shape":
                varied = _rescaled(varied, varied.sum(axis=1), centre.sum())
        yield Members(sample, region, centre, varied)


def _sides(systematic: OrdinarySystematic, templates: list[Members]) -> list[dict[str, list[Array]]]:
    """For each template, the up side and perhaps the down side, by the suffix of the parameter."""
    if systematic.up:
        return [{"": list(each.varied)} for each in templates]
    if systematic.envelope:
        tables = [np.vstack([each.nominal, each.varied]) for each in templates]
        return [{"": [table.max(axis=0), table.min(axis=0)]} for table in tables]
    counts = {len(each.varied): each.sample for each in templates}
    if len(counts) > 1:
        listed = ", ".join(f"'{sample}' has {count}" for count, sample in counts.items())
        raise UserError(f"the samples' members can't be matched up: {listed}. List 'members', or split the systematic.")
    if systematic.hessian:
        deviations = [each.varied - each.nominal for each in templates]
    elif (count := min(counts)) > 1:
        deviations = [(each.varied - each.varied.mean(axis=0)) / np.sqrt(count - 1) for each in templates]
    else:
        raise UserError("a single replica has no spread.")
    shifts = principal_shifts([each.nominal for each in templates], deviations)
    return [
        {f"_{index}": [each.nominal + shift, each.nominal - shift] for index, shift in enumerate(own)}
        for each, own in zip(templates, shifts, strict=True)
    ]


def _check_size(name: str, systematic: OrdinarySystematic, templates: list[Members]) -> None:
    if not any((each.varied != each.nominal).any() for each in templates) and systematic.effect == "full":
        raise UserError(f"it changes no yield. Check that '{name}' names something that the regions use.")


def inject(
    spec: Json, analysis: Analysis, nominals: Mapping[str, Filled], filled: Mapping[str, list[Filled]]
) -> list[Json]:
    """Add the modifiers of every ordinary systematic to a workspace's dict, and return the record of it."""
    injection = Injection(spec, "")
    for name in analysis.ordinary:
        _inject(injection, analysis, name, nominals, filled)
    return injection.record


def _inject(
    shared: Injection, analysis: Analysis, name: str, nominals: Mapping[str, Filled], filled: Mapping[str, list[Filled]]
) -> None:
    systematic = analysis.ordinary[name]
    with about(f"Systematic '{name}'"):
        templates = [
            each
            for sample in varied_samples(analysis, name)
            for each in _members(systematic, sample, nominals[sample], filled[step_of(name, sample)])
        ]
        _check_size(name, systematic, templates)
        by_template = _sides(systematic, templates)
    effect: Effect = "shape" if systematic.effect == "shape" else "full"
    for (sample, region, nominal, _), by_suffix in zip(templates, by_template, strict=True):
        injection = shared.on(sample, effect=effect, prune=systematic.prune, replace=systematic.replace, filled=True)
        own = f"_{sample}" * systematic.per_sample + f"_{region}" * systematic.per_region
        for suffix, sides in by_suffix.items():
            up, *down = (smoothed(nominal, side) if systematic.smooth else side for side in sides)
            if down and systematic.symmetrise != "none":
                up, down[0] = symmetrised(nominal, up, down[0], systematic.symmetrise)
            parameter = f"{systematic.parameter or name}{suffix}{own}"
            lower = Variation(nominal, down[0]) if down else None
            injection.variation(parameter, region, Variation(nominal, up), lower, nonclosure=False)
