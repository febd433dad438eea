"""A fit's main results in words, for the terminal and the top of the report."""

from typing import NamedTuple

from pyhf_neural.aliases import Json
from pyhf_neural.display import PlusMinus, decimals
from pyhf_neural.results.spectrum import Spectrum

# The conventional p-value below which a review asks for an explanation.
POOR_FIT = 0.01


class Headline(NamedTuple):
    """`data` says whether the value is observed or expected."""

    result: str
    value: str
    data: str


def _offsets(offsets: list[float], places: int) -> str:
    down, up = (f"{abs(each):.{places}f}" for each in offsets)
    return f"± {up}" if down == up else f"+{up} -{down}"


def _estimate(scan: Json) -> str:
    errors = scan["errors"]
    places = decimals(max(map(abs, errors["total"])))
    total, statistical, systematic = (_offsets(errors[key], places) for key in ("total", "statistical", "systematic"))
    bound = ", limited by its bound" * any(scan["at_bound"])
    return f"{round(scan['best'], places) + 0.0:.{places}f} {total} (stat. {statistical}, syst. {systematic}){bound}"


def fiducial(total: Spectrum) -> Headline:
    value, statistical, systematic = total.values[0], total.statistical[0], total.systematic[0]
    places = decimals(total.uncertainties[0])
    parts = f"stat. ± {statistical:.{places}f}, syst. ± {systematic:.{places}f}"
    name = "Fiducial cross-section" if total.is_cross_section else "Fiducial yield"
    return Headline(name, f"{PlusMinus(value, total.uncertainties[0])} ({parts}) {total.unit()}".strip(), "observed")


def summary(files: Json) -> list[Headline]:
    poi, rows = files["fit"]["poi"], []
    if scan := files.get("scan"):
        rows.append(Headline(poi, _estimate(scan), scan["kind"]))
        if learned := files["impacts"]["groups"].get("DSNN"):
            share = f"{(learned / files['impacts']['total']) ** 2:.0%} of its variance"
            rows.append(Headline(f"Learned systematics on {poi}", share, scan["kind"]))
    if (p_value := files["fit"]["goodness_of_fit"]["p_value"]) is not None and p_value <= POOR_FIT:
        rows.append(Headline("The model does not fit the data", f"p = {p_value:.2g}", "observed"))
    if limit := files.get("limit"):
        title, (_, low, median, high, _) = f"95% CL upper limit on {poi}", limit["expected"]
        rows += [] if limit["observed"] is None else [Headline(title, f"{limit['observed']:.3g}", "observed")]
        band = "" if None in (low, high) else f" (68% of experiments: {low:.3g} to {high:.3g})"
        rows.append(Headline(title, f"{median:.3g}{band}", f"expected if {poi} = 0"))
    if significance := files.get("significance"):
        for key, data in (("observed", "observed"), ("expected", f"expected if {poi} = 1")):
            if significance[key] is not None:
                rows.append(Headline(f"Significance of {poi}", f"{significance[key]:.2f} sigma", data))
    return rows + [Headline(name.capitalize(), "does not exist", "see the report") for name in files.get("missing", ())]
