import csv
import json

import pyhf_neural as pn
from pyhf_neural.display import PlusMinus, Table


def test_results_display_themselves(reweighter, small_run):
    spec = json.loads((small_run / "out/workspace.json").read_text().replace('"generator"', '"<b>&"'))
    for result in (reweighter, pn.Spectrum.load(small_run / "out/spectrum.json"), pn.fit(spec)):
        assert result._repr_html_().startswith("<table>")
        assert len(repr(result).splitlines()) > 3
    assert "&lt;b&gt;&amp;" in result._repr_html_()


def test_names_stay_text_in_csv_and_latex():
    table = Table("Yields", ["sample", "SR"], [["=cmd|x", PlusMinus(12.3456, 0.25)], [r"t_t & \input{a} 5%", -1.5]])
    assert list(csv.reader(table.to_csv().splitlines())) == [
        ["sample", "SR", "SR uncertainty"],
        ["'=cmd|x", "12.3456", "0.25"],
        [r"t_t & \input{a} 5%", "-1.5", ""],
    ]
    assert r"=cmd\textbar{}x & 12.35 $\pm$ 0.25 \\" in table.to_latex()
    assert r"t\_t \& \textbackslash{}input\{a\} 5\% & -1.5 \\" in table.to_latex()
