"""Writes the reference pages from the source: python docs/generate.py. A test checks that they are current."""

import ast
import inspect
import itertools
import re
import textwrap
import typing
from pathlib import Path

import click
from pydantic import BaseModel

import pyhf_neural
from pyhf_neural.cli import cli
from pyhf_neural.config.analysis import Analysis
from pyhf_neural.config.sources import Source

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- docs/generate.py writes this page from the source. -->"


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def _descriptions(model):
    """The string below each field."""
    found = {}
    for base in (base for base in reversed(model.__mro__) if base.__module__.startswith("pyhf_neural")):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = below.value.value
    return found


def _models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _title(model):
    return re.sub(r"(?<=.)(?=[A-Z])", " ", re.sub("Config$|Spec$", "", model.__name__)).capitalize()


def _link(model):
    return f"[{_title(model).lower()}](#{_title(model).lower().replace(' ', '-')})"


def _default(field):
    if field.is_required():
        return "required"
    value = field.default
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    shown = isinstance(value, int | float | str | tuple) and value != ()
    return f"`{list(value) if isinstance(value, tuple) else value}`" if shown else ""


def analysis_file():
    lines = [
        "# The analysis file",
        NOTICE,
        "An analysis file is YAML, and its paths are relative to it. An unknown or repeated key is an error. Other "
        "pages describe [expressions](expressions.md), [input files](inputs.md) and [what a run writes](outputs.md).",
    ]
    waiting, seen = [Analysis], set()
    while waiting:
        if (model := waiting.pop(0)) in seen:
            continue
        seen.add(model)
        described, rows, children = _descriptions(model), ["| Key | Default | Meaning |", "|---|---|---|"], []
        extends_source = issubclass(model, Source) and model is not Source
        for name, field in model.model_fields.items():
            if extends_source and name in Source.model_fields:
                continue
            inner = list(dict.fromkeys(_models_in(field.annotation)))
            children += inner
            more = f" See {' and '.join(map(_link, inner))}." if inner else ""
            rows.append(f"| `{name}` | {_default(field)} | {_cell(described[name])}{more} |")
        also = f" It also has the keys of a {_link(Source)}." * extends_source
        lines += [f"## {_title(model)}", inspect.cleandoc(model.__doc__) + also, "\n".join(rows)]
        waiting = [Source] * extends_source + children + waiting
    return lines


def _commands(group, parent):
    for name, command in group.commands.items():
        context = click.Context(command, parent, name, show_default=True)
        yield from _commands(command, context) if isinstance(command, click.Group) else [context]


def commands():
    lines, explained = ["# Commands", NOTICE], set()
    lines.append("A mistake in the input ends in a short message and exit code 1. Each option is explained once.")
    for context in _commands(cli, click.Context(cli, info_name="pyhf-neural")):
        command = context.command
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        lines += [
            f"## {context.command_path.removeprefix('pyhf-neural ')}",
            f"`{usage}`",
            inspect.cleandoc(command.help),
        ]
        options = [each.get_help_record(context) for each in command.params if isinstance(each, click.Option)]
        rows = [f"| `{_cell(names)}` | {_cell(text)} |" for names, text in options if (names, text) not in explained]
        lines += ["\n".join(["| Option | Meaning |", "|---|---|", *rows])] * bool(rows)
        if again := [f"`{re.search('--[a-z-]+', names)[0]}`" for names, text in options if (names, text) in explained]:
            lines.append(f"It {'also ' * bool(rows)}takes {', '.join(again)}, as above.")
        explained.update(options)
    return lines


def api():
    lines = [
        "# Python API",
        NOTICE,
        "Everything here is in `pyhf_neural`. Wherever events are expected, pass file names or patterns, arrays by "
        "name, or a `Sample`. Bad input raises `UserError`, and notes go to the `pyhf_neural` logger.",
        "The built site shows each docstring below its name. In Python, `help(pyhf_neural.NAME)` shows the same.",
    ]
    for name in pyhf_neural.__all__:
        thing = getattr(pyhf_neural, name)
        kind = "class" if inspect.isclass(thing) else "function"
        lines += [f"## {name}", f"```{{eval-rst}}\n.. auto{kind}:: pyhf_neural.{name}\n```"]
    return lines


def pages():
    writers = {"analysis-file": analysis_file, "commands": commands, "api": api}
    return {REFERENCE / f"{name}.md": "\n\n".join(write()) + "\n" for name, write in writers.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
