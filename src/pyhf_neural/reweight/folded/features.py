"""What the published network and that of version 1 see. An undefined feature is NaN until it is scaled."""

from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyhf_neural.reweight.slots import Slots

MAX_ANCHORS = 8
REACH = 5.0


class Bodies(NamedTuple):
    """Objects or sums of objects, each field (entries, bodies). `x` and `y` are the cosine and sine of phi."""

    pt: Tensor
    x: Tensor
    y: Tensor
    eta: Tensor
    mass: Tensor

    def pick(self, index: list[int]) -> "Bodies":
        return Bodies(*(field[:, index] for field in self))


def _defined(mask: Tensor, values: Tensor) -> Tensor:
    return torch.where(mask, values, torch.nan)


def _own(bodies: Bodies) -> list[Tensor]:
    ratio = bodies.mass / bodies.pt
    return [bodies.pt.log(), bodies.eta.abs(), (bodies.mass + 1).log(), (ratio + 0.02).log()]


def _between(a: Bodies, b: Bodies) -> list[Tensor]:
    """Delta phi, delta eta, and the logs of delta R and of the pair's mass and pT. Without eta, they are transverse."""
    chord2 = (a.x - b.x) ** 2 + (a.y - b.y) ** 2
    # ONNX has no atan2, and its stand-in turns NaN into 0.
    dphi = 2 * (chord2 / ((a.x + b.x) ** 2 + (a.y + b.y) ** 2)).sqrt().float().atan().double()
    deta = (a.eta - b.eta).abs()
    gap = torch.where(deta.isnan(), 0.0, deta)
    growth = gap.exp()
    opening = growth + 1 / growth - 2 + chord2
    mass2 = a.pt * b.pt * opening + (a.pt + b.pt) * (a.mass**2 / a.pt + b.mass**2 / b.pt)
    pt2 = (a.pt * a.x + b.pt * b.x) ** 2 + (a.pt * a.y + b.pt * b.y) ** 2
    return [dphi, deta, (gap * gap + dphi * dphi + 0.01).log(), (mass2 + 25).log(), (pt2 + 25).log()]


class RichFeatures(nn.Module):
    """Per object: its kinematics, kind and extras, and its place relative to the leading object of each collection.

    Per event: the kinematics of the leading objects ("anchors"), of sums of objects, and of their pairs.
    """

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots, owners = slots, slots.owners
        ranks = [rank for _, rank in owners]
        self.anchors = sorted(sorted(range(len(owners)), key=ranks.__getitem__)[:MAX_ANCHORS])
        self.leaders = [slot for slot in self.anchors if ranks[slot] == 0]
        # Each sum lists its slots, and the slot that must be filled for it to be defined.
        sums: list[tuple[list[int], int | None]] = [(list(range(len(owners))), None)] if len(owners) > 1 else []
        self.pairs = list(combinations(self.anchors, 2))
        largest = max(slots.collections, key=lambda collection: collection.slots)
        inside = [slot for slot, (owner, _) in enumerate(owners) if owner is largest]
        outside = [slot for slot in range(len(owners)) if slot not in inside]
        if len(inside) > 1:
            leading_two = len(owners) + len(sums)
            sums += [(inside[:count], inside[count - 1]) for count in (2, 3) if count <= len(inside)]
            sums += [(inside, inside[0])] if len(inside) > 2 else []
            self.pairs += [(leading_two, slot) for slot in self.anchors if slot not in inside[:2]]
            if len(outside) > 1:
                self.pairs += [(len(owners) + len(sums), other) for other in (leading_two, *inside[:3])]
                sums.append((outside, None))
        self.sums = sums
        self.has_eta = nn.Buffer(torch.tensor([owner.has_eta for owner, _ in owners]), persistent=False)
        kinds = [[float(owner is c) for c in slots.collections] + [min(rank, 5)] for owner, rank in owners]
        self.kinds = nn.Buffer(torch.tensor(kinds), persistent=False)

    def _summed(self, objects: Tensor, x: Tensor, y: Tensor) -> tuple[Bodies, Tensor]:
        pt, growth, mass = objects[..., 0], objects[..., 1].exp(), objects[..., 3]
        pz = pt * (growth - 1 / growth) / 2
        parts = torch.stack([pt * x, pt * y, pz, (pt * pt + pz * pz + mass * mass).sqrt(), pt])
        px, py, pz, energy, scalar = torch.stack([parts[..., members].sum(-1) for members, _ in self.sums], dim=-1)
        filled = torch.stack(
            [scalar[:, i] if last is None else pt[:, last] for i, (_, last) in enumerate(self.sums)], 1
        )
        # The floor of 1 GeV keeps a perfectly balanced event from amplifying rounding errors.
        pt = (px * px + py * py + 1).sqrt()
        rapidity = ((energy + pz + 1) / (energy - pz + 1)).log() / 2
        mass = ((energy * energy - pz * pz - px * px - py * py).clamp(min=0) + 1).sqrt()
        fields = (_defined(filled > 0, field) for field in (pt, px / pt, py / pt, rapidity, mass))
        return Bodies(*fields), _defined(filled > 0, scalar.log())

    def _extras(self, objects: Tensor) -> Tensor:
        columns = [objects[..., :0]]
        for index, collection in enumerate(self.slots.collections):
            mine = (self.kinds[:, index] > 0) & (objects[..., 0] > 0)
            for column, levels in enumerate(collection.levels, start=4):
                value = objects[..., column]
                coded = [(value == level).double() for level in levels] or [value]
                columns.append(_defined(mine[..., None], torch.stack(coded, dim=-1)))
        return torch.cat(columns, dim=-1)

    def forward(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        # Invariant masses are differences of large numbers, hence double precision.
        objects = objects.double()
        present = objects[..., 0] > 0
        # onnxruntime 1.20 has these only in single precision.
        x, y = objects[..., 2].float().cos().double(), objects[..., 2].float().sin().double()
        pt, x_, y_, mass = (_defined(present, field) for field in (objects[..., 0], x, y, objects[..., 3]))
        single = Bodies(pt, x_, y_, _defined(present & self.has_eta, objects[..., 1]), mass)
        own = torch.cat([torch.stack([*_own(single), single.eta, x_, y_], dim=-1), self._extras(objects)], dim=-1)
        relative = [_between(single, single.pick([leader]))[2] for leader in self.leaders]
        kinds = self.kinds.double().expand(objects.shape[0], -1, -1)
        per_object = torch.cat([own, torch.stack(relative, dim=-1), kinds], dim=-1)

        per_event = [own[:, self.anchors].flatten(1), present[:, self.anchors].double()]
        if self.sums:
            summed, scalar = self._summed(objects, x, y)
            bodies = Bodies(*(torch.cat(pair, dim=1) for pair in zip(single, summed, strict=True)))
            first, second = map(list, zip(*self.pairs, strict=True))
            per_event += [*_own(summed)[:3], scalar, *_between(bodies.pick(first), bodies.pick(second))]
        return per_object.float(), torch.cat(per_event, dim=1).float()


class PaperFeatures(nn.Module):
    """pT, eta, phi, mass and an ID: 0.6 without eta (MET), a tenth of the first extra (flavour), else by collection."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        owners = [owner for owner, _ in slots.owners]
        ids = [0.1 * (1 + slots.collections.index(owner)) if owner.has_eta else 0.6 for owner in owners]
        self.ids = nn.Buffer(torch.tensor(ids), persistent=False)
        self.flavoured = nn.Buffer(torch.tensor([bool(owner.levels) for owner in owners]), persistent=False)
        known = [[True, owner.has_eta, True, owner.has_eta, True] for owner in owners]
        self.known = nn.Buffer(torch.tensor(known), persistent=False)

    def forward(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        ids = torch.where(self.flavoured, objects[..., min(4, objects.shape[2] - 1)] / 10, self.ids)
        features = torch.cat([objects[..., :4], ids[..., None]], dim=-1)
        return _defined(self.known & (objects[..., :1] > 0), features), objects[:, 0, :0]


class Scaler(nn.Module):
    """Drops constant features, scales the others and bounds them, so that no event gets a wild factor."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.kept = nn.Buffer(torch.zeros(size, dtype=torch.int64))
        self.centre, self.width = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    @classmethod
    def learn(cls, features: Tensor, *, min_max: bool = False) -> "Scaler":
        flat = features.flatten(0, -2).double()
        low, high = flat.nan_to_num(torch.inf).amin(0), flat.nan_to_num(-torch.inf).amax(0)
        kept = (high - low > 1e-5).nonzero()[:, 0]
        centre = low if min_max else flat.nanmean(0)
        width = high - low if min_max else ((flat - centre) ** 2).nanmean(0).sqrt()
        scaler = cls(len(kept))
        scaler.load_state_dict({"kept": kept, "centre": centre[kept], "width": width[kept]})
        return scaler

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features.index_select(-1, self.kept) - self.centre) / self.width
        return torch.where(scaled.isnan(), 0.0, scaled.clamp(-REACH, REACH))
