import numpy as np
import uproot
from helpers import write_tree

import pyhf_neural as pn


def test_friend_tree(reweighter, samples, tmp_path):
    pn.write_factors(reweighter, write_tree(tmp_path / "events.root", samples[0]), tmp_path / "friend.root")
    with uproot.open(tmp_path / "friend.root") as file:
        assert file.classname_of("Factors") == "TTree"
        np.testing.assert_allclose(file["Factors/factor"].array(), reweighter(samples[0]))
