"""The search of examples/search as a cabinetry config, written out by hand so that the two can be compared."""

import runpy
import shutil
from pathlib import Path

import uproot
import yaml

EXAMPLE = Path(__file__).parents[1] / "examples/search"
MASS_BINS = [300, 400, 500, 600, 700, 800, 900, 1000, 1100, 1200, 1400, 1600]
REGIONS = {
    "SR_1b": ("mass", "(n_btags == 1) & (met > 80) & (lepton_pt > 45)", MASS_BINS),
    "SR_2b": ("mass", "(n_btags == 2) & (met > 80) & (lepton_pt > 45)", MASS_BINS),
    "CR_top": ("mass", "(n_btags == 2) & (met <= 80) & (lepton_pt > 45)", [300, 400, 500, 600, 800, 1200]),
    "CR_W": ("met", "(n_btags == 0) & (lepton_pt > 45)", [20, 50, 80, 110, 150, 200, 300]),
}
SAMPLES = {
    "ttbar": ("ttbar", 30),
    "W+jets": ("wjets", 40),
    "single top": ("singletop", 4),
    "diboson": ("diboson", 2),
    "Zprime1000": ("zprime1000", 0.15),
}
FACTORS = {
    "pileup": ("sf_pileup_{}", SAMPLES),
    "b_tagging": ("sf_btag_{}", SAMPLES),
    "mistagging": ("sf_mistag_{}", SAMPLES),
    "lepton_efficiency": ("sf_lepton_{}", SAMPLES),
    "trigger": ("sf_trigger", SAMPLES),
    "top_pt": ("w_top_pt", ["ttbar"]),
    "top_ISR": ("w_isr_{}", ["ttbar", "single top"]),
    "top_FSR": ("w_fsr_{}", ["ttbar", "single top"]),
    "W_scale": ("w_scale_{}", ["W+jets"]),
}
BRANCHES = {
    "jet_scale": ("mass", "mass_jes_{}", SAMPLES),
    "jet_resolution": ("mass", "mass_jer", ["ttbar"]),
    "MET_soft_term": ("met", "met_soft_{}", SAMPLES),
    "lepton_scale": ("lepton_pt", "lepton_pt_scale_{}", SAMPLES),
}
RATES = {
    "luminosity": (0.017, list(SAMPLES)),
    "single_top_rate": (0.1, "single top"),
    "diboson_rate": (0.3, "diboson"),
    "signal_acceptance": (0.05, "Zprime1000"),
}
SMOOTHED = {"Smoothing": {"Algorithm": "353QH, twice"}}


def _systematics(weight):
    def shape(name, suffix, samples, side, two_sided=True, **more):
        sides = {"Up": side("up"), "Down": side("down") if two_sided else {"Symmetrize": True}}
        return (
            {"Name": f"{name} {suffix}", "ModifierName": name, "Type": "NormPlusShape", "Samples": samples}
            | sides
            | more
        )

    for name, (size, samples) in RATES.items():
        sides = {"Up": {"Normalization": size}, "Down": {"Normalization": -size}}
        yield {"Name": name, "Type": "Normalization", "Samples": samples} | sides
    for name, (factor, samples) in FACTORS.items():
        for sample in samples:
            text = f"{weight(*SAMPLES[sample])} * {factor}"
            yield shape(name, sample, sample, lambda side, text=text: {"Weight": text.format(side)}, "{" in factor)
    for name, (old, new, samples) in BRANCHES.items():
        for region, (variable, cut, _) in REGIONS.items():
            texts = {"Variable": variable.replace(old, new), "Filter": cut.replace(old, new)}
            sides = {side: {key: text.format(side) for key, text in texts.items()} for side in ("up", "down")}
            more = {"Regions": region} | (SMOOTHED if name == "jet_resolution" else {})
            yield shape(name, region, list(samples), sides.get, "{" in new, **more)
    yield shape("b_jet_scale", "all", list(SAMPLES), lambda side: {"Tree": f"flavour_{side}"})
    for name in ("ttbar_shower", "ttbar_generator"):
        up = {"SamplePath": f"{name}.root", "Weight": weight(name, 30)}
        yield shape(name, "all", "ttbar", {"up": up}.get, False, **SMOOTHED)


def write_search(folder, events):
    """The ntuples, analysis.yml with one signal and no pruning or validation region, and cabinetry's config.yml."""
    runpy.run_path(str(EXAMPLE / "make_ntuples.py"))["make_ntuples"](folder / "ntuples", events)
    shutil.copy(EXAMPLE / "analysis.yml", folder / "example.yml")
    analysis = yaml.safe_load((EXAMPLE / "analysis.yml").read_text())
    analysis["regions"] = {name: analysis["regions"][name] for name in REGIONS}
    analysis["samples"] = {name: analysis["samples"][name] | {"point": {}} for name in SAMPLES}
    analysis["normfactors"]["mu"] = {"bounds": [0, 10]}
    del analysis["systematics"]["trigger"]["prune"]
    (folder / "analysis.yml").write_text(yaml.safe_dump(analysis, sort_keys=False))

    def weight(file, cross_section):
        with uproot.open(folder / f"ntuples/{file}.root") as opened:
            generated = float(opened["Events/genWeight"].array(library="np").sum(dtype="f8"))
        return f"genWeight * {1000 * cross_section / generated!r}"

    samples = [{"Name": "Data", "Tree": "Events", "SamplePath": "data.root", "Data": True}]
    for name, (file, cross_section) in SAMPLES.items():
        samples.append(
            {"Name": name, "Tree": "Events", "SamplePath": f"{file}.root", "Weight": weight(file, cross_section)}
        )
    config = {
        "General": {
            "Measurement": "m",
            "POI": "mu",
            "HistogramFolder": "histograms/",
            "InputPath": "ntuples/{SamplePath}",
        },
        "Regions": [
            {"Name": name, "Variable": x, "Filter": cut, "Binning": bins} for name, (x, cut, bins) in REGIONS.items()
        ],
        "Samples": samples,
        "Systematics": list(_systematics(weight)),
        "NormFactors": [
            {"Name": name, "Samples": sample, "Nominal": 1, "Bounds": [0, highest]}
            for name, sample, highest in (("mu", "Zprime1000", 10), ("norm_ttbar", "ttbar", 3), ("norm_W", "W+jets", 3))
        ],
    }
    (folder / "config.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    return config
