"""DSNN systematics in an existing cabinetry config, and our fit results in cabinetry's plots."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import uproot

from pyhf_neural.aliases import Array, Json
from pyhf_neural.errors import UserError, about, optional, unknown
from pyhf_neural.events.histograms import Binning, as_hist, bin_index, make_axis
from pyhf_neural.events.sample import Sample
from pyhf_neural.export.root import shifted
from pyhf_neural.fitting.results import Exclusion, FitResult, Ranking, Scan
from pyhf_neural.workspace.shapes import carried, split

if TYPE_CHECKING:
    from pyhf_neural.reweight.reweighter import Reweighter


def cabinetry_router(config: Json, reweighters: Mapping[str, "Reweighter"], router: Any = None) -> Any:
    """A router for `cabinetry.templates.build` that fills the named NormPlusShape systematics by reweighting.

    It fills `Up`, and `Down` too unless the config symmetrises it.
    """
    cabinetry = optional("cabinetry", "cabinetry")
    # cabinetry's own rules say which files, filter, weight and bins a nominal template has.
    rules, router = cabinetry.templates.builder, router or cabinetry.route.Router()
    factors: dict[tuple[str, str, str], Array] = {}

    def build(region: Json, sample: Json, systematic: Json, template: str | None) -> Any:
        reweighter, nominal = reweighters[systematic["Name"]], (region, sample, Json(), None)
        binning, tree = Binning(make_axis("x", rules._binning(region))), rules._position_in_file(*nominal[1:])
        texts = [rules._variable(*nominal), rules._weight(*nominal) or "1", rules._filter(*nominal) or "1"]
        sums = np.zeros((2, 2, len(binning.axis)))
        for path in rules._ntuple_paths(config["General"]["InputPath"], *nominal):
            for file in Sample(path, tree=tree).paths:
                if (key := (systematic["Name"], str(file), tree)) not in factors:
                    varied = reweighter.reweighted(Sample(file, tree=tree, weight="1"))
                    factors[key] = np.concatenate(
                        [[], *varied.map(lambda chunk: chunk.weight, [], label="Reweighting")]
                    )
                with uproot.open(file) as opened:
                    values, weight, passes = (_column(opened[tree], text) for text in texts)
                index, weight = bin_index(binning.axis.edges, values), weight * (passes != 0)
                sums += [binning.sums(index, weight), binning.sums(index, weight * factors[key])]
        before, after = sums[:, 0]
        with about(f"Systematic '{systematic['Name']}' on sample '{sample['Name']}' in region '{region['Name']}'"):
            sides = shifted({"data": before, "modifiers": split("", before, carried(before, before, after), None)})[""]
        return as_hist(binning.axis, np.array([sides[str(template)], sums[1, 1]]))

    for name in reweighters:
        if name not in (
            known := [each["Name"] for each in config.get("Systematics", []) if each["Type"] == "NormPlusShape"]
        ):
            raise unknown("NormPlusShape systematic", name, known)
        literal = "".join(f"[{character}]" if character in "*?[" else character for character in name)
        for side in ("Up", "Down"):
            router.register_template_builder(systematic_name=literal, template=side)(build)
    return router


def _column(tree: Any, text: str) -> Array:
    """cabinetry's expressions are uproot's, so uproot evaluates them here as it does for the other templates."""
    try:
        return np.full(tree.num_entries, float(text))
    except ValueError:
        values = tree.arrays([text])[text]
    if values.ndim > 1:
        raise UserError(f"'{text}' is a list per event, and a reweighted template needs one value.")
    return np.asarray(values, dtype=float)


def to_cabinetry(result: FitResult | Ranking | Scan | Exclusion) -> Any:
    """The container that `cabinetry.visualize` takes for a fit, a ranking, a scan or a limit."""
    containers = optional("cabinetry", "cabinetry").fit
    if isinstance(result, FitResult):
        p_value = result.goodness_of_fit["p_value"]
        return containers.FitResults(
            result.values,
            result.uncertainties,
            result.names,
            result.correlation,
            result.twice_nll,
            -1 if p_value is None else p_value,
        )
    if isinstance(result, Ranking):
        column = {
            key: np.array([row[key] for row in result.rows])
            for key in ("value", "uncertainty", "parameter", "prefit", "postfit")
        }
        shifts = [column[stage][:, side] for stage in ("prefit", "postfit") for side in (1, 0)]
        return containers.RankingResults(column["value"], column["uncertainty"], column["parameter"].tolist(), *shifts)
    if isinstance(result, Scan):
        return containers.ScanResults(
            result.parameter, result.best, result.uncertainty, np.array(result.values), np.array(result.delta_twice_nll)
        )
    if not isinstance(result, Exclusion) or result.scan is None:  # type: ignore[redundant-expr]
        raise UserError("cabinetry has plots for a fit, a ranking, a scan and a limit only.")
    curves = [np.array(result.scan[key]) for key in ("observed", "expected", "values")]
    return containers.LimitResults(result.observed, np.array(result.expected), *curves, 1 - result.scan["level"])
