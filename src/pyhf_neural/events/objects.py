"""Physics objects, however they are stored, as one padded array in GeV."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import awkward as ak
import numpy as np

from pyhf_neural.aliases import Array
from pyhf_neural.config.objects import KINEMATICS, ObjectSpec
from pyhf_neural.errors import UserError, unknown
from pyhf_neural.events.chunk import Chunk
from pyhf_neural.events.expressions.functions import wrap
from pyhf_neural.events.expressions.names import other_names
from pyhf_neural.events.expressions.values import Values, aligned, as_lists, parents
from pyhf_neural.events.expressions.vectors import SEPARATORS, SPELLINGS

__all__ = ["Objects", "infer", "pad", "read_objects", "resolve", "wrap"]

#: A negative mass counts as rounding up to this share of the momentum. An energy with NanoAOD's shortest
#: mantissa, 8 bits, is off by up to 2**-9, which gives a mass of 0.06 of the momentum.
ROUNDED_MASS = 0.3


def _find(prefix: str, spellings: Collection[str], branches: Collection[str]) -> str | None:
    """The branch of a prefix with one of some suffixes, in any case."""
    suffixes = {f"{separator}{spelling}".lower() for separator in SEPARATORS for spelling in spellings}
    for start in other_names(prefix):
        found = [name for name in branches if name.startswith(start) and name[len(start) :].lower() in suffixes]
        # coffea's schemas add copies under their own names, such as Jet_pt for Jet_PT.
        if len({name.lower() for name in found}) > 1:
            raise UserError(f"Both {found[0]} and {found[1]} fit the prefix '{prefix}'. Name the branch to use.")
        if found:
            return found[0]
    return None


def resolve(spec: ObjectSpec, branches: Collection[str]) -> ObjectSpec:
    """Replace a prefix by the branch names that it stands for, which is what a model remembers."""
    fields = {name: getattr(spec, name) for name in KINEMATICS if getattr(spec, name)}
    extra = dict(spec.extra)
    if spec.prefix:
        found = {name: [_find(prefix, SPELLINGS[name], branches) for prefix in spec.prefix] for name in KINEMATICS}
        for name, names in found.items():
            if any(names) and not all(names) and name not in fields and name in {"pt", "eta", "phi", "px", "py", "pz"}:
                raise unknown("branch", f"{spec.prefix[names.index(None)]}_{name}", branches)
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
        if (width := values.shape[1]) > 1:
            # Most files are in order already. Stored pT is often rounded, so ties are common, and eta breaks them.
            pt = values[..., 0].ravel()
            misplaced = (pt[1:] >= pt[:-1]) & (pt[1:] > 0)
            misplaced[width - 1 :: width] = False
            unsorted = np.zeros(len(values), dtype=bool)
            unsorted[np.flatnonzero(misplaced) // width] = True
            rows = values[unsorted]
            order = np.lexsort((rows[..., 1], -rows[..., 0]), axis=1)
            values[unsorted] = np.take_along_axis(rows, order[..., None], axis=1)
        return values[:, :slots] if slots <= width else np.pad(values, ((0, 0), (0, slots - width), (0, 0)))


def read_objects(chunk: Chunk, spec: ObjectSpec) -> Objects:
    """Read a resolved collection. Padding is a pT of 0 or `missing`, or NaN in all components."""
    (first, slots), *_ = spec.fields.items()
    for field, texts in spec.fields.items():
        if len(texts) not in {1, len(slots)}:
            raise UserError(f"An object has {len(slots)} expression(s) for {first}, but {len(texts)} for {field}.")
    groups = [
        _read_group(chunk, spec, {field: texts[index % len(texts)] for field, texts in spec.fields.items()})
        for index in range(len(slots))
    ]
    if len(groups) == 1:
        return groups[0]
    return Objects(np.concatenate([each.values for each in groups], 1), np.hstack([each.present for each in groups]))


def _read_group(chunk: Chunk, spec: ObjectSpec, texts: Mapping[str, str]) -> Objects:
    """The objects of one expression for each field. The work is done on flat arrays, and padding comes last."""
    fields, offsets = _flat_fields(chunk, texts)
    size = int(offsets[-1])

    def require(good: Array, field: str, problem: str = "is NaN, infinite or absent", advice: str = "") -> None:
        if not good.all():
            entry = chunk.entry[parents(offsets)[np.argmin(good)]]
            raise UserError(f"{chunk.origin}: '{texts[field]}' {problem} in entry {entry}.{advice}")

    data = {field: _with_nan(each, size) for field, each in fields.items()}
    unsound = [field for field, each in fields.items() if each.absent is not None or each.broken is not None]
    empty = _padding(data, spec.missing, bool(unsound))
    for field in unsound:
        require(np.isfinite(data[field]) | empty, field)
    if "pt" in data:
        advice = " If that value marks an absent object, give it as 'missing'."
        require((data["pt"] > 0) | empty, "pt", "is negative", advice)

    # The last row stays 0, and fills the slots that an entry's list doesn't reach.
    table = np.zeros((size + 1, 4 + len(spec.extra)))
    unit = {"GeV": 1.0, "MeV": 1000.0}[spec.unit]
    with np.errstate(all="ignore"):
        pt, eta, phi, mass = _polar({field: each for field, each in data.items() if field in KINEMATICS})
        if np.any(mass < 0):
            rounded = (mass >= -ROUNDED_MASS * pt * np.cosh(eta)) | (mass == spec.missing) | empty
            problem = "is far below 0" if "mass" in data else "is far below the momentum"
            require(rounded, "mass" if "mass" in data else "e", problem, " Check its unit and meaning.")
            mass = np.maximum(mass, 0)
        if not np.all(np.abs(phi) < np.pi):
            phi = wrap(np.asarray(phi, dtype=float))
    for column, values in enumerate([pt, eta, phi, mass, *(data[f"extra:{name}"] for name in spec.extra)]):
        table[:-1, column] = values
    if unit != 1:
        table[:, [0, 3]] /= unit
    table[np.flatnonzero(empty)] = 0

    counts = np.diff(offsets)
    if (counts == 1).all():
        return Objects(table[:-1, None], ~empty[:, None])
    width = max(int(counts.max()), 1)
    rows = np.full(len(counts) * width, size)
    rows[np.repeat(np.arange(len(counts)) * width - offsets[:-1], counts) + np.arange(size)] = np.arange(size)
    present = np.append(~empty, False)[rows].reshape(-1, width)
    return Objects(table.take(rows, axis=0).reshape(len(counts), width, -1), present)


def _flat_fields(chunk: Chunk, texts: Mapping[str, str]) -> tuple[dict[str, Values], Array]:
    """Each field with one element per object, and where each entry's objects start."""
    values = {field: chunk.evaluated(text) for field, text in texts.items()}
    first = next(iter(texts))
    for field, each in values.items():
        if len(each.offsets) > 1:
            raise UserError(f"{chunk.origin}: '{texts[field]}' is a list of lists, not one value for each object.")
    values[first] = as_lists(values[first], len(chunk))
    (offsets,) = values[first].offsets
    for field, each in values.items():
        if each.offsets and not np.array_equal(each.offsets[0], offsets):
            raise UserError(f"{chunk.origin}: '{texts[field]}' and '{texts[first]}' hold different numbers of objects.")
    if (np.diff(offsets) == 1).all():
        return values, offsets
    return dict(zip(values, aligned(list(values.values()))[0], strict=True)), offsets


def _with_nan(values: Values, size: int) -> Array:
    sound = values.absent is None and values.broken is None and values.data.dtype.kind == "f"
    data = values.data if sound else Values(values.data, (), values.absent, values.broken).exported()
    return np.broadcast_to(data, size)


def _padding(data: Mapping[str, Array], missing: float, has_nan: bool) -> Array:
    transverse = [data[name] for name in ("pt", "px", "py") if name in data]
    marks = [np.logical_and.reduce([each == value for each in transverse]) for value in (0, missing)]
    if has_nan:
        directions = [data[name] for name in ("eta", "phi", "pz") if name in data]
        marks.append(np.logical_and.reduce([np.isnan(each) for each in (*transverse, *directions)]))
    return np.logical_or.reduce(marks)


def _polar(fields: Mapping[str, Array]) -> tuple[Array, ...]:
    """pT, eta, phi and mass. A negative squared mass gives a negative mass."""
    zero = np.zeros(())
    if "px" not in fields and "e" not in fields:
        return fields["pt"], fields.get("eta", zero), fields.get("phi", zero), fields.get("mass", zero)
    # Importing vector takes longer than reading most files, which don't need it.
    import vector

    shape = next(iter(fields.values())).shape
    defaults = {"pz": zero} if "px" in fields else {"phi": zero}
    defaults |= {} if "e" in fields else {"mass": zero}
    components = defaults | dict(fields)
    momentum = vector.array({name: np.broadcast_to(each, shape).astype(float) for name, each in components.items()})
    return momentum.pt, momentum.eta, momentum.phi, momentum.mass
