"""A reweighter's model file."""

from pyhf_neural.aliases import Json, PathLike
from pyhf_neural.learning.modelfile import load_model, save_model
from pyhf_neural.reweight.distilled.ratio import DistilledRatio
from pyhf_neural.reweight.domain import Domain
from pyhf_neural.reweight.factors import Factors
from pyhf_neural.reweight.features.table import Features
from pyhf_neural.reweight.ratio import Ratio
from pyhf_neural.reweight.slots import Reader


def save_reweighter(path: PathLike, header: Json, factors: Factors) -> None:
    header = header | {"reader": factors.reader.model_dump(), "at_truth_level": factors.at_truth_level}
    parts: Json = {}
    if factors.features:
        header["features"], parts["scaling"] = factors.features.stored()
    for own_header, own_parts in (factors.ratio.stored(), factors.domain.stored()):
        header, parts = header | own_header, parts | own_parts
    save_model(path, "reweighter", header, parts)


def _version_1(header: Json) -> Json:
    """Version 1 kept what a model reads with its classifiers, and its DSNN never read `observables`."""
    learner = header["learner"]
    reader = {"slots": learner.get("slots", {"collections": []})}
    reader |= {"observables": learner.get("observables", []), "event": learner.get("event")}
    # It called samples different from 3.5 sigma on.
    summary = header["summary"] | {"differs": header["summary"]["significance"] > 3.5}
    settings = header["settings"] | {"observables": reader["observables"]}
    return header | {"reader": reader, "summary": summary, "settings": settings, "at_truth_level": False}


def load_reweighter(path: PathLike) -> tuple[Json, Factors]:
    header, parts = load_model(path, "reweighter")
    header = _version_1(header) if header["format_version"] == 1 else header
    reader = Reader.parse(header["reader"])
    features = Features.restored(reader, header["features"], parts["scaling"]) if "features" in header else None
    ratio: Ratio
    if features and "distilled" in parts:
        ratio = DistilledRatio.restored(features, header, parts)
    else:
        from pyhf_neural.reweight.folded.ratio import FoldedRatio

        ratio = FoldedRatio.restored(header["settings"]["method"], header, parts["ratio"])
    domain = Domain.restored(features, header, parts)
    return header, Factors(reader, features, ratio, domain, at_truth_level=header["at_truth_level"])
