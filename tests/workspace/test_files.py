import gzip
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jsonpatch
import jsonpointer
import numpy as np
import pyhf
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import pyhf_neural as pn
from pyhf_neural.workspace.files import patched


@pytest.fixture
def spec(rng):
    return toys.workspace(rng)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(spec, tmp_path, encoding):
    (tmp_path / "é w.json").write_bytes(json.dumps(spec, indent=1).replace("\n", "\r\n").encode(encoding))
    assert dict(pn.load_workspace(tmp_path / "é w.json")) == spec


@pytest.mark.parametrize(
    ("pointer", "value", "message"),
    [
        ("/channels/0/samples/1/data/2", np.nan, "channel 'channel_2', sample 'sample_1', bin 2"),
        ("/channels/0/samples/1/modifiers/2/data/lo", 0, "sample 'sample_1'.*normsys 'syst_1'"),
        ("/channels/0/samples/1/modifiers/1/data/hi_data", [1], "histosys 'syst_0' has 1 bins"),
        ("/channels/1/name", "channel_2", "appears twice"),
        ("/observations/1/name", "chanel_1", "Did you mean 'chanel_1'"),
        ("/channels/1/samples/2/data/1", "3", r"channels\[1\].samples\[2\].data\[1\]"),
    ],
)
def test_what_would_fit_wrongly_is_refused(spec, pointer, value, message):
    with pytest.raises(pn.UserError, match=message):
        pn.load_workspace(jsonpointer.set_pointer(spec, pointer, value))


def pointers(node, path=""):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield f"{path}/{key}"
        yield from pointers(child, f"{path}/{key}")


@given(st.data(), st.sampled_from([None, "x", [], {}, 1.5, [[1]], True]))
def test_quick_validation_refuses_all_that_pyhf_does(data, value):
    spec = toys.workspace(np.random.default_rng(0), bins=6)
    jsonpointer.set_pointer(spec, data.draw(st.sampled_from(list(pointers(spec)))), value)
    try:
        pyhf.Workspace(spec)
    except Exception:
        with pytest.raises(pn.UserError):
            pn.load_workspace(spec)


def test_repeated_json_key(tmp_path):
    (tmp_path / "w.json").write_text('{"version": 1, "version": 2}')
    with pytest.raises(pn.UserError, match="repeats the key 'version'"):
        pn.load_workspace(tmp_path / "w.json")


def test_patchsets(spec):
    patches = [
        {
            "metadata": {"name": f"m{i}", "values": [i]},
            "patch": [{"op": "replace", "path": "/channels/0/samples/0/data/0", "value": i}],
        }
        for i in (1, 2)
    ]
    metadata = {
        "references": {"hepdata": "ins1234567"},
        "description": "",
        "digests": {"sha256": pyhf.utils.digest(spec)},
        "labels": ["m"],
    }
    patchset = {"metadata": metadata, "patches": patches, "version": "1.0.0"}
    assert pn.load_workspace(spec, [patchset], patch_name="m2")["channels"][0]["samples"][0]["data"][0] == 2
    with pytest.raises(pn.UserError, match="2 patches"):
        pn.load_workspace(spec, [patchset])
    with pytest.raises(pn.UserError, match="doesn't fit"):
        pn.load_workspace(spec, [[{"op": "remove", "path": "/channels/9"}]])


def test_a_compressed_workspace_and_an_odd_name(spec, tmp_path):
    (path := tmp_path / "w [1]*.json.gz").write_bytes(gzip.compress(json.dumps(spec).encode()))
    assert dict(pn.load_workspace(path)) == spec
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(pn.UserError, match="Cannot read"):
        pn.load_workspace(path)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_workspace_behind_a_url(spec, tmp_path, cli):
    (tmp_path / "w.json.gz").write_bytes(gzip.compress(json.dumps(spec).encode()))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert str(pn.fit(spec)) in cli("fit", f"http://127.0.0.1:{server.server_port}/w.json.gz")
            assert "Cannot read" in cli("fit", f"http://127.0.0.1:{server.server_port}/none.json", code=1)
        finally:
            server.shutdown()


def test_loading_copies_and_keeps_the_digest(spec):
    spec["observations"][0]["data"] = [1, 2.0, 3]
    before, loaded = json.dumps(spec), pn.load_workspace(spec)
    assert pyhf.utils.digest(loaded) == pyhf.utils.digest(spec)
    loaded["channels"][0]["samples"][0]["data"][0] = -1
    moves = [{"op": "move", "from": "/channels/0/samples/0", "path": "/channels/0/samples/1"}]
    for patch in (moves, [{"op": "remove", "path": "/channels/0/samples/1/modifiers/1"}]):
        assert patched(spec, patch, 0, "") == jsonpatch.apply_patch(spec, patch)
    assert json.dumps(spec) == before


def test_every_form_that_pyhf_takes_is_taken(spec):
    settings = {"name": "shape_0", "factors": [1, 2, 3], "auxdata": [1, 2, 3], "fixed": False}
    spec["measurements"][0]["config"]["parameters"] += [settings, {"name": "mu", "bounds": [[0, np.inf]]}]
    assert pn.load_workspace(spec) == pyhf.Workspace(spec)
