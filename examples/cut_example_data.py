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
TRAINING = {"ttbar": 9000, "ttbar_biased": 4000, "singletop": 4000, "wjets": 3000, "wjets_biased": 5000}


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


def write(table: pa.Table, name: str) -> None:
    (TARGET / name).parent.mkdir(exist_ok=True)
    packing = {"compression": "zstd", "compression_level": 12, "use_dictionary": False, "use_byte_stream_split": True}
    pq.write_table(table.replace_schema_metadata(), TARGET / name, **packing)


def cut_whole_events(source: Path) -> None:
    """The training, the pseudo-data and the predictions share no event."""
    for process, count in TRAINING.items():
        write(pq.read_table(source / f"train/{process}.parquet")[:count], f"simulation/{process}.parquet")
    for process, path, start, in_data, in_prediction in (
        ("ttbar", "train/ttbar", TRAINING["ttbar"], 4000, 16_000),
        ("wprime", "validation/wprime", 0, 1000, 8000),
    ):
        table = pq.read_table(source / f"{path}.parquet")[start:]
        truth = [name for name in table.column_names if name.startswith("Gen")]
        write(table[:in_data].drop_columns(truth), f"recorded/{process}.parquet")
        write(table[in_data : in_data + in_prediction].select(truth), f"{process}_generated.parquet")


if __name__ == "__main__":
    cut_events(Path(sys.argv[1]) / "wjets")
    cut_whole_events(Path(sys.argv[1]) / "events")
