import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import awkward as ak
import numpy as np
import pytest
import uproot

from pyhf_neural import Sample, UserError
from pyhf_neural.events.locations import fingerprint

COLUMNS = {"x": np.arange(10.0), "weight": np.full(10, 2.0)}


def write(path, trees=("Events",)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as handle, uproot.recreate(handle) as file:
        for factor, name in enumerate(trees, start=1):
            file.mktree(name, {"x": "f8", "weight": "f8"}).extend(COLUMNS | {"weight": factor * COLUMNS["weight"]})
    return path


def test_a_double_star_finds_every_depth(tmp_path):
    for place in ("a.root", "2017/b.root", "2018/B/c.root", "old.root/d.root"):
        write(tmp_path / place)
    assert len(Sample(tmp_path / "**/*.root")) == len(Sample(tmp_path / "**")) == 40
    with pytest.raises(UserError, match="is a folder"):
        Sample(tmp_path / "2017")


def test_a_tree_after_a_colon(tmp_path):
    path = write(tmp_path / "a.root", ("nominal", "JES/up"))
    assert Sample(f"{path}:JES/up").total() == Sample(f"{tmp_path}/*.root:JES/up", tree="nominal").total() == 40
    assert Sample([f"{path}:JES/up", f"{path}:nominal"]).total() == 60
    assert Sample(write(tmp_path / "12:30/b.root:x")).total() == 20
    with pytest.raises(UserError, match="Name one with 'tree'"):
        Sample(path)


@pytest.fixture
def served(tmp_path):
    """The address of a web server for `tmp_path`, which answers single ranges as real ones do."""

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = tmp_path / self.path.partition("?")[0].lstrip("/")
            if not path.is_file():
                self.send_error(404)
                return b""
            content, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if wanted else 200)
            content = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", str(path.stat().st_mtime_ns))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_files_on_a_web_server(tmp_path, served):
    path = write(tmp_path / "a.root", ("nominal", "up"))
    ak.to_parquet(ak.Array(COLUMNS), tmp_path / "b.parquet")
    sample = Sample([f"{served}/a.root:up", f"{served}/b.parquet?version=2"], cut="x > 6")
    assert (sample.total(), sample.paths, len(sample.files)) == (18, [], 2)
    before = fingerprint(f"{served}/a.root")
    os.utime(path, (0, 0))
    assert fingerprint(f"{served}/a.root") != before
    with pytest.raises(UserError, match=f"{served}/absent.root"):
        Sample(f"{served}/absent.root")
