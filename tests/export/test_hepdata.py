import tarfile

import numpy as np
import pytest
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import pyhf_neural as pn


# hepdata_lib leaves files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_hepdata(small_run, tmp_path, cli):
    out = small_run / "out"
    cli(
        "export",
        "hepdata",
        out / "spectrum.json",
        "--workspace",
        out / "unfolded/workspace.json",
        "-o",
        tmp_path / "upload.tar.gz",
    )
    with tarfile.open(tmp_path / "upload.tar.gz") as archive:
        archive.extractall(tmp_path / "files", filter="data")
    assert FullSubmissionValidator().validate(directory=str(tmp_path / "files"))
    spectrum, table = (
        pn.Spectrum.load(tmp_path / "files/spectrum.json"),
        yaml.safe_load((tmp_path / "files/covariance.yaml").read_text()),
    )
    np.testing.assert_allclose(
        [row["value"] for row in table["dependent_variables"][0]["values"]], spectrum.covariance.ravel(), rtol=1e-8
    )
    assert (tmp_path / "files/workspace.json").exists()
