"""The inference of a run: everything that its report shows about one workspace."""

import fnmatch
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pyhf_neural.aliases import Json
from pyhf_neural.errors import UserError
from pyhf_neural.fitting.grid import limits
from pyhf_neural.fitting.inference import Inference
from pyhf_neural.fitting.results import Result
from pyhf_neural.pipeline.likelihoods import Likelihood
from pyhf_neural.pipeline.steps import Steps
from pyhf_neural.storage import read_json, write_json

log = logging.getLogger(__name__)

# These carry a covariance, and mean nothing one by one.
FOLDED = {"unfolding": "unfolding_*", "MC statistics": "staterror_*"}


def _write_fits(workspace: Path, validation: list[str], learned: list[str], is_search: bool) -> list[Path]:
    """A limit or a significance may not exist, as when a bin has data but no background. The report then says why."""
    inference = Inference(workspace, validation=validation)
    results: dict[str, Result] = {"fit": inference.fit(), "yields": inference.yields()}
    optional: dict[str, Callable[[], Result]] = {}
    if inference.poi:
        fold = {group: [names] for group, names in FOLDED.items() if fnmatch.filter(inference.parameter_names, names)}
        results |= {
            "scan": inference.scan(statistical=fold.get("unfolding", ())),
            "ranking": inference.ranking(per_bin=False, fold=fold),
            "impacts": inference.impacts({"DSNN": [name for name in learned if name in inference.parameter_names]}),
        }
        optional = {"limit": inference.limit, "significance": inference.significance} if is_search else {}
    missing = {}
    for name, compute in optional.items():
        try:
            results[name] = compute()
        except UserError as error:
            missing[name] = str(error)
            log.warning("There is no %s. %s", name, error)
    contents = {name: result.to_json() for name, result in results.items()} | ({"missing": missing} if missing else {})
    for name, content in contents.items():
        write_json(workspace.with_name(f"{name}.json"), content)
    return [workspace.with_name(f"{name}.json") for name in contents]


def fit_likelihood(likelihood: Likelihood, place: str, steps: Steps) -> Json:
    """Write and fit one workspace, and return the contents of the results' files by their names."""
    folder, suffix, validation = steps.folder / place, "" if place == "." else " of the spectrum", likelihood.validation
    written = steps.run(f"the workspace{suffix}", likelihood.depends, partial(likelihood.write, folder))
    files = {"modifiers": read_json(folder / "modifiers.json")}
    workspace = folder / ("workspace_with_validation.json" if validation else "workspace.json")
    learned = list(dict.fromkeys(row["parameter"] for row in files["modifiers"]["record"]))
    # Without a sample that the POI leaves alone, there is no background to test against.
    spec = read_json(workspace)
    poi = spec["measurements"][0]["config"]["poi"]
    is_search = any(
        sample["name"] != "unfolding" and all(modifier["name"] != poi for modifier in sample["modifiers"])
        for channel in spec["channels"]
        for sample in channel["samples"]
    )
    arguments = (workspace, validation, learned, is_search)
    results = steps.run(f"the fit{suffix}", arguments, partial(_write_fits, *arguments))
    if folder / "patchset.json" in written:
        grid = [folder / "workspace_background.json", folder / "patchset.json"]
        results.append(
            steps.file(
                "the limits of the grid",
                [grid, validation],
                "limits.json",
                lambda path: limits(*grid, validation=validation).save(path),
            )
        )
    return files | {path.stem: read_json(path) for path in results}
