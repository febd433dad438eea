"""P(truth | reco) for a whole event.

The encoder decides which tokens have a truth, and gives each residual a distribution of its own. The diffusion then
draws all of the event's residuals together, in the variables that make each of those distributions a unit Gaussian.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from pyhf_neural.aliases import Array, Json
from pyhf_neural.events.whole import Content
from pyhf_neural.learning.training import train
from pyhf_neural.unfold.diffusion import Diffusion
from pyhf_neural.unfold.noise import uniforms
from pyhf_neural.unfold.transforms import MASS_FLOOR
from pyhf_neural.unfold.whole.networks import Denoiser, Encoder, Geometry, Marginals, pair_kinds
from pyhf_neural.unfold.whole.tokens import Tokeniser, Tokens

# A step takes two batches, since each holds events of one size only.
BATCH, BATCHES = 192, 2
ENCODER_EPOCHS, DENOISER_EPOCHS = 30, 35
FEWEST_STEPS, MOST_STEPS = 300, 9000
# So many tokens at a time keep a network's activations in the processor's cache.
TOKENS_AT_ONCE = 4096
LATENT_REACH = 5.0


def _by_size(present: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each number of tokens, the events that have it, and their slots as (tokens, events)."""
    counts = present.sum(1)
    for count in counts.unique().tolist():
        if count:
            events = (counts == count).nonzero()[:, 0]
            yield events, present[events].nonzero()[:, 1].view(-1, count).T


def _in_blocks(present: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for events, slots in _by_size(present):
        size = len(events) if present.is_cuda else max(1, TOKENS_AT_ONCE // len(slots))
        yield from zip(events.split(size), slots.split(size, dim=1), strict=True)


def _shuffled(present: Tensor, rng: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches without end."""
    groups = list(_by_size(present))
    while True:
        batches = []
        for events, slots in groups:
            order = torch.randperm(len(events), generator=rng, device=events.device)
            batches += [(events[part], slots[:, part]) for part in order.tensor_split(-(-len(order) // BATCH))]
        for index in torch.randperm(len(batches), generator=rng, device=present.device).tolist():
            yield batches[index]


class Described(NamedTuple):
    """What the encoder says of each token, flat. `row` gives a token's place from its event and slot."""

    row: Tensor
    role: Tensor
    base: Tensor
    state: Tensor
    logit: Tensor
    raw: Tensor


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    denoiser_width: int
    denoiser_depth: int

    @classmethod
    def for_events(cls, count: int) -> "Shape":
        return cls(64, 3, 48, 2) if count > 20_000 else cls(32, 2, 24, 2)


class EventPosterior(nn.Module):
    diffusion = Diffusion("velocity", steps=3)

    def __init__(self, tokeniser: Tokeniser, shape: Shape) -> None:
        super().__init__()
        self.tokeniser, self.shape = tokeniser, shape
        kinds, size, spares = len(tokeniser.kinds), tokeniser.size, tokeniser.spares
        self.encoder = Encoder(tokeniser.input_size, size, kinds, spares, shape.width, shape.depth)
        self.denoiser = Denoiser(shape.width, size, kinds, shape.denoiser_width, shape.denoiser_depth)
        # A token's role is its kind, plus the number of kinds if it is a spare.
        spare = np.arange(len(tokeniser.slot_kinds)) >= len(tokeniser.slot_kinds) - spares
        self.roles = nn.Buffer(torch.tensor(tokeniser.slot_kinds + kinds * spare), persistent=False)
        self.free = nn.Buffer(torch.tensor(np.tile(tokeniser.free, (2, 1))), persistent=False)
        self.spatial = nn.Buffer(~torch.tensor(2 * tokeniser.transverse), persistent=False)
        # For each role and coordinate: the residuals' mean, width, lowest and highest value.
        self.residuals = nn.Buffer(torch.zeros(4, 2 * kinds, size))

    def to_json(self) -> Json:
        return {"tokeniser": self.tokeniser.to_json(), "shape": vars(self.shape)}

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self.roles.device)

    def _follows(self, exists: Tensor) -> Tensor:
        """(..., slots): false for a spare whose kind's previous spare has no truth."""
        later = (self.roles == self.roles.roll(1)) & (self.roles >= len(self.tokeniser.kinds))
        return ~later | exists.roll(1, -1)

    # The encoder.

    def _encode(self, tokens: Tokens[Tensor], events: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        seen, role = slots[: len(slots) - self.tokeniser.spares], self.roles[slots]
        kind, (pt, eta, phi, mass) = role[: len(seen)], tokens.vectors[events, seen].unbind(-1)
        vectors, kinds = (pt / self.tokeniser.unit, eta, phi, mass / self.tokeniser.unit), len(self.tokeniser.kinds)
        geometry = Geometry.of(vectors, self.spatial[kind], pair_kinds(kind, kinds))
        return self.encoder(tokens.inputs[events, seen], geometry, kind, role)

    def _marginals(self, raw: Tensor, role: Tensor) -> Marginals:
        return Marginals.of(raw, self.residuals[0][role], self.residuals[1][role])

    def _tokens(self, reco: Array) -> Tokens[Tensor]:
        return Tokens(*map(self._tensor, self.tokeniser.tokens(reco)))

    def _describe(self, tokens: Tokens[Tensor]) -> Described:
        present = tokens.present
        index, total = present.flatten().cumsum(0).view(present.shape) - 1, int(present.sum())
        state, out = (tokens.base.new_empty(total, size) for size in (self.shape.width, 1 + 4 * self.tokeniser.size))
        for events, slots in _in_blocks(present):
            state[index[events, slots]], out[index[events, slots]] = self._encode(tokens, events, slots)
        return Described(
            index, self.roles.expand_as(present)[present], tokens.base[present], state, out[:, 0], out[:, 1:]
        )

    # The diffusion.

    def _context(self, described: Described, rows: Tensor | slice) -> Tensor:
        role = one_hot(described.role[rows], len(self.free))
        return self.denoiser.context(torch.cat([described.state[rows], described.raw[rows] / 2, role], dim=-1))

    def _placer(self, described: Described, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """From u to the coordinates. No residual goes beyond the largest that the training saw."""
        role, base = described.role[rows], described.base[rows]
        marginals, lowest, highest = self._marginals(described.raw[rows], role), *self.residuals[2:, role]
        return lambda u: marginals.place(u).clamp_(lowest, highest).add_(base)

    def _velocity(self, described: Described, rows: Tensor, context: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """For u of (tokens, events, coordinates), and a time for each event or for all."""
        role, kinds, place = described.role[rows], len(self.tokeniser.kinds), self._placer(described, rows)
        free, spatial, pair_kind = self.free[role], self.spatial[role], pair_kinds(role % kinds, kinds)
        moving, massive, unit = free[..., 0], free[..., 3], self.tokeniser.unit

        def velocity(u: Tensor, time: Tensor) -> Tensor:
            u = u * free
            first, second, phi, mass = place(u)[..., :4].permute(2, 0, 1).contiguous()
            pt = torch.where(spatial, first.clamp(max=20).exp() / unit, (first**2 + second**2).sqrt()) * moving
            phi = phi + torch.atan2(second, first) * ~spatial
            vectors = pt, second * spatial, phi, (mass.exp() - MASS_FLOOR) * pt * massive
            return self.denoiser(context, u, pt, Geometry.of(vectors, spatial, pair_kind), time) * free

        return velocity

    def _drawn_roles(self) -> Tensor:
        """For each slot, whether it has anything to draw. The event's own token has nothing without features."""
        return self.free.any(1)[self.roles]

    # Training.

    def learn(self, truth: Array, reco: Array, weight: Array, steps: int | None, rng: torch.Generator) -> list[float]:
        """Train the encoder, and then the diffusion. Returns the diffusion's loss curve."""
        tokens, blur = self._tokens(reco), np.random.default_rng(rng.initial_seed())
        exists, residuals = map(self._tensor, self.tokeniser.residuals(truth, reco, tokens.base.cpu().numpy(), blur))
        weights = self._tensor((weight / weight.mean()).astype(np.float32)) / (BATCH * BATCHES)
        for role in range(len(self.free)):
            if len(found := residuals[exists & (self.roles == role)]) > 1:
                self.residuals[:, role] = torch.stack([found.mean(0), found.std(0), found.amin(0), found.amax(0)])
        self.residuals[1] += self.residuals[1] == 0

        def steps_for(epochs: int) -> int:
            return steps or min(MOST_STEPS, max(FEWEST_STEPS, epochs * len(truth) // (BATCH * BATCHES)))

        self._learn_encoder(tokens, exists, residuals, weights, steps_for(ENCODER_EPOCHS), rng)
        return self._learn_denoiser(tokens, exists, residuals, weights, steps_for(DENOISER_EPOCHS), rng)

    def _encoder_loss(
        self, tokens: Tokens[Tensor], exists: Tensor, residuals: Tensor, events: Tensor, slots: Tensor
    ) -> Tensor:
        """Minus the log likelihood of each event's truth, were the residuals independent."""
        role, there, out = self.roles[slots], exists[events, slots], self._encode(tokens, events, slots)[1]
        undecided = self.spatial[role] & self._follows(exists[events]).gather(1, slots.T).T
        odds = binary_cross_entropy_with_logits(out[..., 0], there.float(), reduction="none")
        density = self._marginals(out[..., 1:], role).latent(residuals[events, slots])[1]
        return (odds * undecided - (density * self.free[role]).sum(-1) * there).sum(0)

    def _learn_encoder(
        self,
        tokens: Tokens[Tensor],
        exists: Tensor,
        residuals: Tensor,
        weight: Tensor,
        steps: int,
        rng: torch.Generator,
    ) -> list[float]:
        batches = _shuffled(tokens.present, rng)

        def part() -> Tensor:
            events, slots = next(batches)
            return weight[events] @ self._encoder_loss(tokens, exists, residuals, events, slots)

        return train(self.encoder, _summed(part), steps=steps, rate=4e-3, decay=0.1, label="Training the encoder")

    def _learn_denoiser(
        self,
        tokens: Tokens[Tensor],
        exists: Tensor,
        residuals: Tensor,
        weight: Tensor,
        steps: int,
        rng: torch.Generator,
    ) -> list[float]:
        described, batches = self._describe(tokens), _shuffled(exists & self._drawn_roles(), rng)
        latent = self._marginals(described.raw, described.role).latent(residuals[tokens.present])[0]
        latent = latent.clamp(-LATENT_REACH, LATENT_REACH) * self.free[described.role]

        def part() -> Tensor:
            events, slots = next(batches)
            rows = described.row[events, slots]
            twice = rows.repeat_interleave(2, dim=1)
            velocity = self._velocity(described, twice, self._context(described, rows).repeat_interleave(2, dim=1))

            # The diffusion takes an event as one flat vector, and gives it two opposite noises.
            def denoiser(x: Tensor, time: Tensor) -> Tensor:
                u = x.view(2 * len(events), len(rows), -1).transpose(0, 1)
                return velocity(u, time[:, 0].repeat_interleave(2, dim=0)).transpose(0, 1).reshape(x.shape)

            clean = latent[rows.T].flatten(1)[:, None]
            return weight[events] @ self.diffusion.loss(denoiser, clean, rng) * clean.shape[-1]

        return train(self.denoiser, _summed(part), steps=steps, rate=4e-3, decay=0.05, label="Training the diffusion")

    # Drawing.

    def draw(self, reco: Array, keys: Array, draws: int, seed: int) -> Content:
        """`draws` consecutive truth events for each reco event."""
        tokens = self._tokens(reco)
        described, size = self._describe(tokens), self.tokeniser.size
        event, slot = (each.cpu().numpy() for each in tokens.present.nonzero().T)
        luck = self._tensor(uniforms(keys[event] + slot, draws * (1 + size), seed)).view(len(event), draws, 1 + size)
        real = (luck[..., 0] < described.logit.sigmoid()[:, None]) | ~self.spatial[described.role, None]
        exists = (real[described.row] & tokens.present[..., None]).transpose(1, 2).flatten(0, 1)
        for _ in range(max(kind.spares for kind in self.tokeniser.kinds) - 1):
            exists &= self._follows(exists)
        exists &= self._drawn_roles()

        context, rng, parts = self._context(described, slice(None)), torch.Generator(luck.device), []
        for drawn, slots in _in_blocks(exists):
            rows = described.row[drawn // draws, slots]
            noise = torch.erfinv(2 * luck[rows, drawn % draws, 1:] - 1) * 2**0.5
            u = self.diffusion.sample(self._velocity(described, rows, context[rows]), noise, rng)
            points = self._placer(described, rows)(u * self.free[described.role[rows]])
            parts.append((drawn.expand_as(slots).flatten(), slots.flatten(), points.flatten(0, 1)))
        empty = (tokens.present.nonzero()[:0, 0], tokens.present.nonzero()[:0, 0], described.base[:0])
        found = (torch.cat(each).cpu().numpy() for each in zip(empty, *parts, strict=True))
        return self.tokeniser.events(len(reco) * draws, *found)


def _summed(part: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return lambda: torch.stack([part() for _ in range(BATCHES)]).sum()
