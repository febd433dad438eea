"""One quantity's names in the sibling formats of a layout."""

import re
from collections.abc import Collection
from functools import lru_cache

#: Each pattern, and what another format has in its place.
RENAMINGS = [
    # NanoAOD v15 renamed the particle-flow MET.
    (r"^MET(?=[_.]|$)", "PFMET"),
    (r"^PFMET(?=[_.]|$)", "MET"),
    # PHYSLITE keeps a variable in a container's fixed or dynamic store, and coffea's schema drops both names.
    (r"AuxDyn(?=\.|$)", "Aux"),
    (r"Aux(?=\.|$)", "AuxDyn"),
    (r"^(?:Analysis)?(\w+?)Aux(?:Dyn)?(?=\.|$)", r"\1"),
]


@lru_cache(maxsize=4096)
def other_names(name: str) -> list[str]:
    """A branch's or a prefix's own name, then those to try. A record's field `Jet.pt` is a column `Jet_pt`."""
    name, written = without_colons(name), name
    renamed = [written, name, *(re.sub(old, new, name) for old, new in RENAMINGS)]
    return list(dict.fromkeys(spelling for each in renamed for spelling in (each, each.replace(".", "_"))))


def without_colons(name: str) -> str:
    """An RNTuple's `JetsAuxDyn:pt` or `JetsAux:.pt`, as the TTree spells it."""
    return re.sub(r"(Aux(?:Dyn)?):[._]?(?=.)", r"\1.", name)


def find_branch(name: str, available: Collection[str]) -> str | None:
    return next((each for each in other_names(name) if each in available), None)
