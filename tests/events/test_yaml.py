import pytest

from pyhf_neural import UserError
from pyhf_neural.config.yamlfile import read_yaml


@pytest.mark.parametrize(
    "line", ["cut: ! (x > 0)", "cut: !good && x > 0", "cut: !(x > 0)", "weight: x > 0 ? a : b", "\tcut: x", "cut: *x"]
)
def test_an_expression_that_yaml_would_change_is_refused(tmp_path, line):
    (tmp_path / "a.yml").write_text(f"files: a.root\n{line}\n")
    with pytest.raises(UserError, match="a.yml: line 2 .* in quotes"):
        read_yaml(tmp_path / "a.yml")


def test_quoted_and_plain_expressions_arrive_whole(tmp_path):
    (tmp_path / "a.yml").write_text('cut: "! (x > 0)"\nweight: ~a & (b != 1) | c[:,0]\n', encoding="utf-8-sig")
    assert read_yaml(tmp_path / "a.yml") == {"cut": "! (x > 0)", "weight": "~a & (b != 1) | c[:,0]"}
