"""The published baseline: AdaBoost on observables, with 200 trees of depth 5, in four folds by event number."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.events.sample import Chunk
from pyhf_neural.learning.training import across_cores
from pyhf_neural.reweight.features import Scaler
from pyhf_neural.reweight.learner import BLOCK, Labelled, Learner, Scores

TREES, DEPTH = 200, 5
NODES = 2 ** (DEPTH + 1)
MISSING = -99.0


def _boost(table: Array, label: Array, weight: Array, count: int, seed: int, left_out: int) -> Array:
    """Trees as (trees, nodes, [feature, threshold, left, right, vote]), so that a model file needs no pickle."""
    from sklearn.ensemble import AdaBoostClassifier
    from sklearn.tree import DecisionTreeClassifier

    # AdaBoost can't take negative weights. The calibration, which can, corrects for their absence.
    rows = (table[:, 0] != left_out) & (weight > 0)
    boosted = AdaBoostClassifier(DecisionTreeClassifier(max_depth=DEPTH), n_estimators=count, random_state=seed)
    boosted.fit(table[rows, 1:], label[rows], sample_weight=weight[rows])
    trees = np.zeros((count, NODES, 5))
    for stored, estimator, share in zip(trees, boosted.estimators_, boosted.estimator_weights_, strict=False):
        tree = estimator.tree_
        leaf, node = tree.children_left < 0, np.arange(tree.node_count)
        children = [np.where(leaf, node, child) for child in (tree.children_left, tree.children_right)]
        vote = share * (2 * tree.value[:, 0].argmax(axis=1) - 1)
        stored[node] = np.column_stack([np.maximum(tree.feature, 0), tree.threshold, *children, vote])
    return trees


class Trees(Learner):
    folds = 4

    def __init__(self, observables: list[str], event: str | None, signed: bool = False) -> None:
        super().__init__()
        self.observables, self.event, self.signed = observables, event, signed
        self.trees: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.float64))
        self.scaler = Scaler(0)

    def header(self) -> Json:
        return {"observables": self.observables, "event": self.event, "signed": self.signed}

    @property
    def expressions(self) -> list[str]:
        return [*self.observables, *filter(None, [self.event])]

    def read(self, chunk: Chunk) -> Array:
        table = np.column_stack([chunk.values(text, absent=MISSING) for text in self.observables]).astype(np.float32)
        number = chunk.values(self.event) if self.event else table.view(np.uint32).sum(axis=1) % 1_000_003
        return np.column_stack([number % self.folds, table]).astype(np.float32)

    def named_inputs(self, inputs: Array) -> dict[str, Array]:
        return dict(zip(self.observables, np.where(inputs == MISSING, np.nan, inputs).T[1:], strict=True))

    def _votes(self, table: Tensor) -> tuple[Tensor, Tensor]:
        fold, count = table[:, 0].long(), self.trees.shape[1]
        feature, threshold, left, right, vote = self.trees.flatten(0, 2).unbind(1)
        root = (fold[:, None] * count + torch.arange(count, device=fold.device)) * NODES
        node = root
        for _ in range(DEPTH):
            goes_left = table[:, 1:].gather(1, feature.long()[node]) <= threshold[node]
            node = root + torch.where(goes_left, left.long()[node], right.long()[node])
        votes = vote[node].sum(1, keepdim=True).float()
        observables = torch.where(table == MISSING, torch.nan, table)[:, 1:]
        return votes, torch.cat([votes, observables], dim=1) if self.signed else votes

    def forward(self, table: Tensor) -> Scores:
        votes, summary = self._votes(table)
        return Scores(votes.expand(-1, self.folds), table[:, 0].long(), self.scaler(summary))

    def learn(self, data: Labelled, steps: int | None, seed: int) -> tuple[Scores, dict[str, list[float]]]:
        self.signed = bool((data.weight < 0).float().mean() > 0.01)
        job = partial(_boost, data.inputs.numpy(), data.label.numpy(), data.balanced.numpy(), steps or TREES, seed)
        self.trees = torch.from_numpy(np.stack(across_cores(job, range(self.folds), label="Boosting")))
        self.scaler = Scaler.learn(self._votes(data.inputs[:: 1 + len(data.inputs) // 20_000])[1])
        return Scores(*map(torch.cat, zip(*across_cores(self, data.inputs.split(BLOCK)), strict=True))), {}
