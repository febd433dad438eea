"""Every page of the manual and every example in a docstring runs, and prints what it shows."""

import ast
import re
import runpy

import pytest
from helpers import ROOT, SHARED
from snippets import agrees, run_doctest, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>>" in path.read_text("utf-8")]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Missing cross-reference:RuntimeWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_page(page, cli, monkeypatch, request, tmp_path):
    """A page starts in an empty folder. If it reads demo/out, the bundled example has been run there."""
    text = page.read_text("utf-8")
    code, folder = "".join(re.findall(r"^```.*?^```", text, re.S | re.M)), tmp_path / "work"
    if "demo/out" in code:
        folder = request.getfixturevalue("example_run").parent
    folder.mkdir(exist_ok=True)
    if "../shared" in code:
        request.getfixturevalue("shared")
        if not (folder.parent / "shared").exists():
            (folder.parent / "shared").symlink_to(SHARED)
    monkeypatch.chdir(folder)
    run_page(page, cli)


# hepdata-validator leaves files open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("module", MODULES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_docstring_examples(module, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for node in ast.walk(ast.parse(module.read_text("utf-8"))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            run_doctest(text, {}, f"{module.name}: {getattr(node, 'name', '')}")


def test_the_reference_is_current():
    """If not, run docs/generate.py."""
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, path.name


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("[ew]*/**/README.md")], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_links_outside_the_site(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_shown_output_is_compared():
    assert agrees("mu  1.02 +- 0.1\n...\ndone", "mu 1.0251 +- 0.13\nmore 7\ndone\n")
    assert not agrees("mu 1.02", "mu 1.04")
    assert not agrees("3 bins", "4 bins")
    assert not agrees("observed 1.0", "expected 1.0")
    assert agrees("mu 1.02", "mu 1.04", 0.05)
