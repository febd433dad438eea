import shutil

import numpy as np
import pyhf
import pytest
import toys
from helpers import SHARED, SMALL_ANALYSIS, write_small_data
from hypothesis import settings

import pyhf_neural as pn
from pyhf_neural.cli import cli as commands
from pyhf_neural.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(autouse=True)
def _stock_backend():
    yield
    pyhf.set_backend("numpy", "scipy")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.exists():
        pytest.skip("needs the full samples and third-party files in ../shared")
    return SHARED / "data"


@pytest.fixture(scope="session")
def samples():
    rng = np.random.default_rng(0)
    return toys.events(10_000, rng), toys.events(10_000, rng, alternative=True)


@pytest.fixture(scope="session")
def reweighter(samples):
    return pn.Reweighter(steps=300).fit(*samples)


@pytest.fixture(scope="session")
def unfolder():
    rng = np.random.default_rng(0)
    return pn.Unfolder(steps=500).fit(*(toys.pairs(50_000, rng, slope=slope) for slope in (25, 60, 150)))


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_small_data(folder)
    (folder / "analysis.yml").write_text(SMALL_ANALYSIS)
    return folder


@pytest.fixture(scope="session")
def small_run(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "small"
    shutil.copytree(small_data, folder)
    pn.run(folder / "analysis.yml", folder / "out")
    return folder


@pytest.fixture(scope="session")
def example_run(tmp_path_factory):
    """The bundled example, run as a user would."""
    folder = tmp_path_factory.mktemp("manual") / "work"
    commands(["example", str(folder / "demo")], standalone_mode=False)
    pn.run(folder / "demo/analysis.yml", folder / "demo/out")
    return folder / "demo"


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, checks its exit code, and returns all that it printed."""

    def call(*arguments, code=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, messages = capsys.readouterr()
        printed = messages + out
        assert stopped.value.code == code, printed
        return printed

    return call
