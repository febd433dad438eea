"""YAML as people mean it: every scalar is text until the settings say what it is, and no key appears twice."""

from pathlib import Path
from typing import Any

import yaml

from pyhf_neural.errors import UserError, about, reading

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 30


class _Loader(yaml.SafeLoader):
    # YAML 1.1 would read the region `no` as False, 010 as 8 and 1e5 as text.
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UserError(f"it is nested more than {MAX_DEPTH} deep.")
        event = self.peek_event()
        if (getattr(event, "tag", None) or "").startswith("!"):
            # YAML would read `cut: ! (x > 0)` as `(x > 0)`.
            raise UserError(f"line {event.start_mark.line + 1} has a value that starts with '!'. Put it in quotes.")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _check(root: yaml.Node) -> None:
    """Walks the tree with its aliases expanded, so a small file can't stand for a huge one."""
    waiting = [root]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"line {key.start_mark.line + 1} has a key that is not plain text.")
                if key.value in seen:
                    raise UserError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'.")
                seen.add(key.value)
                waiting.append(value)
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    raise UserError(f"it holds more than {MAX_VALUES} values.")


def _syntax_error(error: yaml.MarkedYAMLError) -> UserError:
    line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
    return UserError(
        f"{line} is not valid YAML: {error.problem}. Indent with plain spaces, and put a value in quotes if it holds "
        "': ', or if it holds commas or brackets and stands between braces."
    )


def read_yaml(path: Path) -> Any:
    with reading(path), about(path):
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"it is larger than {MAX_BYTES} bytes.")
        loader = _Loader(path.read_bytes())
        try:
            root = loader.get_single_node()
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error) from error
        if not isinstance(root, yaml.MappingNode):
            raise UserError("it must hold keys and values, such as 'samples:'.")
        _check(root)
        return loader.construct_document(root)
