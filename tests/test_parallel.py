import subprocess
import sys
import threading

import awkward as ak
import hist
import numpy as np
import pytest
import toy_events
import toys
from distributed import Client, Event, WorkerPlugin
from helpers import ROOT

import pyhf_neural as pn
from pyhf_neural.events import sources
from pyhf_neural.parallel import QUIET_CLUSTER, parallel_map

AXIS = hist.axis.Regular(6, 60, 420, name="HT")


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=2, threads_per_worker=1, **QUIET_CLUSTER) as running:
        yield running


def test_same_results_on_a_cluster(client, reweighter, unfolder, samples, rng, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 2000)
    data, workspace = toys.pairs(5000, rng), toys.workspace(rng)

    def everything():
        trained = pn.Reweighter(steps=10, preset="paper").fit(*samples)
        spectrum = unfolder.spectrum(data, hist.axis.Variable([20, 50, 200], name="pt"), validate=False)
        return (
            reweighter(samples[0]),
            trained(samples[0]),
            unfolder.unfold(data)["pt"],
            spectrum.covariance,
            pn.Inference(workspace).toys(30).values,
        )

    alone = everything()
    with pn.cluster(client.scheduler.address):
        for found, wanted in zip(everything(), alone, strict=True):
            # Only the order of sums may differ, and the networks are in single precision: 100 roundings of 1e-7.
            np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_whole_events_on_a_cluster(client, rng, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 500)
    unfolder, data = (
        pn.Unfolder.load(ROOT / "tests/fixtures/v2/unfolder_events.safetensors"),
        toy_events.events(1600, rng),
    )
    alone = unfolder.unfold(data, draws=4)
    with pn.cluster(client.scheduler.address):
        spread = unfolder.unfold(data, draws=4)
    # As above, only the order of sums may differ.
    np.testing.assert_allclose(spread["weight"], alone["weight"], rtol=1e-5)
    np.testing.assert_allclose(ak.flatten(spread["GenJet_pt"]), ak.flatten(alone["GenJet_pt"]), rtol=1e-5)


def test_histograms_survive_a_killed_worker(client, reweighter, samples, monkeypatch, tmp_path):
    class KillOnce(WorkerPlugin):
        finished = 0

        def transition(self, key, start, finish, **_):
            import os
            import signal

            self.finished += finish == "executing"
            if self.finished == 4 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(sources, "CHUNK", 500)
    alone = reweighter.variation(samples[0], AXIS)
    client.register_plugin(KillOnce())
    with pn.cluster(client):
        spread = reweighter.variation(samples[0], AXIS)
    assert (tmp_path / "killed").exists()
    np.testing.assert_array_equal(spread.varied.view(), alone.varied.view())


def test_errors_keep_their_message(client, reweighter, samples):
    with pn.cluster(client), pytest.raises(pn.UserError, match="MeV"):
        reweighter({name: samples[0][name] * 1000 for name in samples[0].fields})


@pytest.mark.usefixtures("client")
def test_workers_that_join_later_are_used():
    """Another cluster is running meanwhile, whose ports must not be in the way."""
    with Client(n_workers=0, processes=False, threads_per_worker=4, **QUIET_CLUSTER) as client:

        def meet(item):
            """Ends only when four tasks run at once."""
            Event(str(item)).set()
            return all(Event(str(other)).wait(timeout=20) for other in range(4))

        later = threading.Timer(0.2, client.cluster.scale, [1])
        later.start()
        with pn.cluster(client):
            assert list(parallel_map(meet, range(4), label="Meeting")) == [True] * 4
        later.join()


def test_a_script_needs_no_main_guard(tmp_path):
    code = "import pyhf_neural as pn\nprint('top')\nwith pn.cluster(1): print(pn.Sample({'weight': [1, 2]}).total())"
    (tmp_path / "script.py").write_text(code)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["top", "3.0"], done.stderr
