from pathlib import Path

import awkward as ak
import hist
import numpy as np
import toys
import uproot

ROOT = Path(__file__).parents[1]
SHARED = ROOT.resolve().parent / "shared"

SMALL_ANALYSIS = """\
luminosity: 0.5
objects:
  jet: {prefix: Jet}
regions:
  two: {cut: nJet == 2, observable: HT, bins: [50, 120, 180, 400]}
  three: {cut: nJet == 3, observable: HT, bins: [75, 200, 500]}
samples:
  signal: {files: signal.root, cut: HT > 180, scale: 0.2, normfactor: mu}
  background: nominal.root
data: data.root
systematics:
  generator: {sample: background, alternative: alternative.root, steps: 40}
unfolding:
  train: pairs.parquet
  steps: 60
  data: reco.parquet
  spectra:
    pt: {observable: pt, bins: [20, 40, 70, 120, 300]}
  predictions:
    jets: {files: pairs.parquet, cross_section: 3000, normfactor: mu_jets}
"""


def write_tree(path, events, name="Events"):
    columns = {field: events[field] for field in events.fields if field != "nJet"}
    jets = {field[4:]: columns.pop(field) for field in events.fields if field.startswith("Jet_")}
    columns["Jet"] = ak.zip(jets)
    with uproot.recreate(path) as file:
        tree = file.mktree(name, {key: values.type.content for key, values in columns.items()})
        if len(events):
            tree.extend(columns)
    return path


def write_small_data(folder):
    rng = np.random.default_rng(3)
    for name, size in (("signal", 1000), ("nominal", 3000), ("alternative", 2800), ("data", 1550)):
        write_tree(folder / f"{name}.root", toys.events(size, rng, alternative=name == "alternative"))
    for name, size in (("pairs", 8000), ("reco", 1500)):
        ak.to_parquet(ak.Array(toys.pairs(size, rng, slope=50)), folder / f"{name}.parquet", extensionarray=False)


def histogram(values, variances=None):
    result = hist.Hist(hist.axis.Regular(len(values), 0, len(values), name="x"), storage="weight")
    result[...] = np.column_stack([values, np.abs(values) / 100 if variances is None else variances])
    return result


def expected(workspace, channel=None, **values):
    """The model's yields with some parameters moved from their initial values."""
    model = workspace.model()
    x = model.config.suggested_init()
    for name, value in values.items():
        x[model.config.par_slice(name).start] = value
    return model.expected_actualdata(x)[model.config.channel_slices[channel] if channel else slice(None)]
