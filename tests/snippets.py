"""Runs a page of the manual from top to bottom, and compares what it prints with what the page shows.

| Block | What happens |
|---|---|
| `yaml` that starts with `# name.yml` | It is saved under that name |
| `python` | It runs |
| `pycon` | It runs as a doctest |
| `console` | Each `$ pyhf-neural ...` line runs, and any lines below it are its output |

`...` stands for any text. A number must be right to one unit of its last digit. Where a figure depends on a training,
a comment above the block gives the scatter, as in `<!-- within 5%: three times the scatter between seeds -->`, or
`<!-- within 5% or 0.1: ... -->` where some figures lie near 0.
"""

import doctest
import re
import shlex
from decimal import Decimal
from pathlib import Path

BLOCK = re.compile(r"(?:^<!-- within ([\d.]+)%(?: or ([\d.]+))?: [^\n]+ -->\n+)?^```(\w+)\n(.*?)^```", re.S | re.M)
NUMBER = r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?(?!\w)"


def agrees(shown, printed, relative=0.0, absolute=0.0):
    def pattern(text):
        words = (r"\s*".join(map(re.escape, re.findall(r"\w+|\S", part))) for part in re.split(NUMBER, text))
        return rf"\s*({NUMBER})\s*".join(words)

    pieces = shown.split("...")
    found = re.fullmatch(r"\s*" + ".*?".join(map(pattern, pieces)) + r"\s*", printed, re.S)
    wanted = [number for piece in pieces for number in re.findall(NUMBER, piece)]

    def close(text, value):
        last_digit = 0 if re.fullmatch(r"-?\d+", text) else 10.0 ** Decimal(text).as_tuple().exponent
        return abs(float(value) - float(text)) <= 1.001 * max(last_digit, relative * abs(float(text)), absolute)

    return bool(found) and all(map(close, wanted, found.groups()))


class Checker(doctest.OutputChecker):
    def __init__(self, *tolerance):
        self.tolerance = tolerance

    def check_output(self, want, got, optionflags):
        return agrees(want.replace("<BLANKLINE>", ""), got, *self.tolerance)


def run_doctest(code, namespace, name, *tolerance):
    test, report = doctest.DocTestParser().get_doctest(code, namespace, name, None, 0), []
    failed = doctest.DocTestRunner(Checker(*tolerance), verbose=False).run(test, out=report.append, clear_globs=False)
    assert not failed.failed, "".join(report)
    namespace.update(test.globs)


def run_page(page, cli):
    namespace = {}
    for percent, absolute, language, code in BLOCK.findall(page.read_text("utf-8")):
        tolerance = float(percent or 0) / 100, float(absolute or 0)
        if language == "python":
            exec(code, namespace)
        elif language == "pycon":
            run_doctest(code, namespace, page.name, *tolerance)
        elif language == "yaml" and (name := re.match(r"# (\S+\.yml)\n", code)):
            Path(name[1]).write_text(code)
        elif language == "console":
            for command in re.split(r"^\$ ", code, flags=re.M)[1:]:
                line, _, shown = command.partition("\n")
                program, *arguments = shlex.split(line, comments=True)
                if program == "pyhf-neural":
                    printed = cli(*arguments, code=int(shown.startswith("Error")))
                    assert not shown.strip() or agrees(shown, printed, *tolerance), f"{line}\n{printed}"
