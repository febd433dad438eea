"""Physics objects, however they are stored, as one padded array in GeV."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import awkward as ak
import numpy as np
import vector

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import KINEMATICS, ObjectSpec
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events.sample import Chunk

SPELLINGS = {
    "pt": ("pt", "met"),
    "eta": ("eta",),
    "phi": ("phi",),
    "mass": ("mass", "m"),
    "e": ("e", "energy"),
    "px": ("px",),
    "py": ("py",),
    "pz": ("pz",),
}
SEPARATORS = ("_", ".", "")


def _find(prefix: str, spellings: Collection[str], branches: Collection[str]) -> str | None:
    suffixes = {f"{separator}{spelling}".lower() for separator in SEPARATORS for spelling in spellings}
    found = [name for name in branches if name.startswith(prefix) and name[len(prefix) :].lower() in suffixes]
    if len(found) > 1:
        raise UserError(f"Both {found[0]} and {found[1]} fit the prefix '{prefix}'. Name the branch to use.")
    return found[0] if found else None


def resolve(spec: ObjectSpec, branches: Collection[str]) -> ObjectSpec:
    """Replace a prefix by the branch names that it stands for, which is what a model remembers."""
    fields = {name: getattr(spec, name) for name in KINEMATICS if getattr(spec, name)}
    extra = dict(spec.extra)
    if spec.prefix:
        found = {name: [_find(prefix, SPELLINGS[name], branches) for prefix in spec.prefix] for name in KINEMATICS}
        fields = {name: names for name, names in found.items() if all(names)} | fields
        for name in (name for name, texts in extra.items() if not texts):
            extra[name] = [_find(prefix, [name], branches) or f"{prefix}_{name}" for prefix in spec.prefix]
    if "pt" in fields and ("phi" in fields or "px" not in fields):
        wanted = {"pt", "eta", "phi", "mass", "e"}
    elif "px" in fields and "py" in fields:
        wanted = {"px", "py", "pz", "mass", "e"}
    elif spec.prefix:
        raise unknown("branch", f"{spec.prefix[0]}_pt", branches)
    else:
        raise UserError("An object needs a prefix, or pt, or px and py.")
    fields = {name: texts for name, texts in fields.items() if name in wanted - ({"e"} if "mass" in fields else set())}
    if "e" in fields and not {"eta", "pz"} & set(fields):
        del fields["e"]
    extra = {name: texts or [name] for name, texts in extra.items()}
    return ObjectSpec(**fields, extra=extra, unit=spec.unit, max=spec.max, missing=spec.missing)


def infer(branches: Collection[str]) -> dict[str, ObjectSpec]:
    """Every prefix that has a pT or a px branch."""
    prefixes = sorted({name[:-3] for name in branches if name.lower().endswith(("_pt", "_px", ".pt"))})
    if not prefixes:
        raise UserError("No branch ends in _pt or _px. Say where the objects are, with 'objects' or 'layout'.")
    return {prefix: ObjectSpec(prefix=[prefix]) for prefix in prefixes}


def pad(values: object, size: int) -> tuple[Array, Array]:
    """Values as (entries, slots), and which of the slots an entry's list reaches."""
    if isinstance(values, np.ndarray):
        table = values.reshape(size, -1)
        return table, np.ones(table.shape, dtype=bool)
    counts = ak.to_numpy(ak.fill_none(ak.num(values, axis=1), 0))
    stored = np.arange(max(counts.max(initial=0), 1)) < counts[:, None]
    table = np.full(stored.shape, np.nan)
    table[stored] = ak.to_numpy(ak.fill_none(ak.flatten(values), np.nan))
    return table, stored


@dataclass(frozen=True)
class Objects:
    """`values` is (entries, slots, 4 + extras): pT, eta, phi and mass first, and zeros where not `present`."""

    values: Array
    present: Array

    def leading(self, slots: int) -> Array:
        """The hardest objects by falling pT, in single precision, padded with zeros to `slots`."""
        values = self.values.astype(np.float32)
        if values.shape[1] > 1:
            # Stored pT is often rounded, so ties are common, and must not depend on the order in the file.
            order = np.lexsort((values[..., 1], -values[..., 0]), axis=1)[:, :slots]
            values = np.take_along_axis(values, order[..., None], axis=1)
        return np.pad(values, ((0, 0), (0, slots - values.shape[1]), (0, 0)))


def read_objects(chunk: Chunk, spec: ObjectSpec) -> Objects:
    """Read a resolved collection. Padding is a pT of 0 or `missing`, or NaN in all components."""
    tables, names = {}, {}
    for field, texts in spec.fields.items():
        parts = [pad(chunk.raw(text), len(chunk))[0] for text in texts]
        tables[field] = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        names[field] = ", ".join(texts)
    first = next(iter(tables))
    for field, table in tables.items():
        if table.shape[1] not in {1, tables[first].shape[1]}:
            raise UserError(f"{chunk.origin}: '{names[field]}' and '{names[first]}' hold different numbers of objects.")
    kinematics = {name: table for name, table in tables.items() if name in KINEMATICS}
    transverse = [kinematics[name] for name in ("pt", "px", "py") if name in kinematics]
    empty = np.isnan(tables[first])
    for name in {"eta", "phi", "py", "pz"} & set(kinematics):
        empty &= np.isnan(kinematics[name])
    for value in (0, spec.missing):
        empty |= np.logical_and.reduce([table == value for table in transverse])
    for field, table in tables.items():
        chunk.require((np.isfinite(table) | empty).all(axis=1), names[field])
    kinematics = {name: np.where(empty, 1.0, table) for name, table in kinematics.items()}
    if "pt" in kinematics and (negative := (kinematics["pt"] < 0).any(axis=1)).any():
        raise UserError(
            f"{chunk.origin}: '{names['pt']}' is negative in entry {chunk.entry[np.argmax(negative)]}. "
            "If that value marks an absent object, give it as 'missing'."
        )
    pt, eta, phi, mass = _polar(kinematics)
    unit = {"GeV": 1.0, "MeV": 1000.0}[spec.unit]
    columns = [pt / unit, eta, wrap(phi), np.maximum(mass, 0) / unit, *(tables[f"extra:{name}"] for name in spec.extra)]
    values = np.stack(np.broadcast_arrays(*columns), axis=-1)
    values[empty] = 0
    return Objects(values, ~empty)


def _polar(fields: Mapping[str, Array]) -> tuple[Array, ...]:
    zero = np.zeros(())
    if "px" not in fields and "e" not in fields:
        return fields["pt"], fields.get("eta", zero), fields.get("phi", zero), fields.get("mass", zero)
    shape = next(iter(fields.values()))
    defaults = {"pz": zero} if "px" in fields else {"phi": zero}
    defaults |= {} if "e" in fields else {"mass": zero}
    momentum = vector.array({name: values + 0 * shape for name, values in (defaults | dict(fields)).items()})
    return momentum.pt, momentum.eta, momentum.phi, momentum.mass


def wrap(angle: Array) -> Array:
    """An angle in [-pi, pi]. Those already inside keep their exact value."""
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))
