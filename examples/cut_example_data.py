"""Cut the bundled example's data from the full samples.

python examples/cut_example_data.py FULL_DATA_FOLDER
"""

import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

TARGET = Path(__file__).parents[1] / "src/pyhf_neural/example/data"
BRANCHES = [
    "event",
    "weight",
    "nJetsAll",
    "mJJ",
    "pTV",
    "dRJJ",
    "Lepton_pt",
    "Lepton_eta",
    "Lepton_phi",
    "MET_pt",
    "MET_phi",
]
EVENTS = {
    "sherpa": ("wjets_sherpa_train", 40_000),
    "pythia": ("wjets_pythia_train", 30_000),
    "wh": ("wh", 5000),
    "ttbar": ("ttbar", 12_000),
}
TRAINING = ["dijets_ct14", "dijets_cteq6l1_biased", "ttbar_ct14", "zjets_ct14", "zjets_ct14_biased", "leptoquark_ct14"]


def cut_events(source: Path) -> None:
    for name, (stem, count) in EVENTS.items():
        tree = uproot.open(source / f"{stem}.root")["Events"]
        columns = {branch: tree[branch].array(entry_stop=count) for branch in BRANCHES}
        # The weights still add up to the whole cross-section.
        scale = ak.sum(tree["weight"].array()) / ak.sum(columns["weight"])
        columns["weight"] = ak.values_astype(columns["weight"] * scale, np.float32)
        columns["Jet"] = ak.zip(
            {field: tree[f"Jet_{field}"].array(entry_stop=count) for field in ("pt", "eta", "phi", "mass", "flavour")}
        )
        with uproot.recreate(TARGET / f"{name}.root", compression=uproot.ZLIB(9)) as file:
            file.mktree("Events", {key: values.type.content for key, values in columns.items()}).extend(columns)


def cut_jets(source: Path, name: str, start: int, stop: int, columns: str = "") -> None:
    table = pq.read_table(source)
    event = table["event"].to_numpy()
    start, stop = np.searchsorted(event, event[[start, stop]])
    table = table.slice(start, stop - start).select(
        [key for key in table.column_names if key == "event" or key.startswith(columns)]
    )
    floats = [field.name for field in table.schema if field.type == pa.float32()]
    (TARGET / name).parent.mkdir(exist_ok=True)
    pq.write_table(table, TARGET / name, compression="zstd", use_dictionary=False, use_byte_stream_split=floats)


if __name__ == "__main__":
    full = Path(sys.argv[1])
    cut_events(full / "wjets")
    for process in TRAINING:
        cut_jets(full / f"jets/{process}.parquet", f"training/{process}.parquet", 0, 25_000)
    # Pseudo-data and predictions share no event.
    for process, stem, in_data, in_prediction in (
        ("wjets", "wjets_ct14", 5000, 50_000),
        ("zprime", "zprime300", 400, 12_000),
    ):
        cut_jets(full / f"jets/{stem}.parquet", f"pseudodata/{process}.parquet", 0, in_data)
        cut_jets(full / f"jets/{stem}.parquet", f"{process}_truth.parquet", 10_000, 10_000 + in_prediction, "truth")
