import json

import pyhf_neural as pn


def test_results_display_themselves(reweighter, small_run):
    spec = json.loads((small_run / "out/workspace.json").read_text().replace('"generator"', '"<b>&"'))
    for result in (reweighter, pn.Spectrum.load(small_run / "out/spectrum.json"), pn.fit(spec)):
        assert result._repr_html_().startswith("<table>")
        assert len(repr(result).splitlines()) > 3
    assert "&lt;b&gt;&amp;" in result._repr_html_()
