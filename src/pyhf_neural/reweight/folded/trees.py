"""The published baseline: AdaBoost on observables, with 200 trees of depth 5, in four folds by event number."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pyhf_neural.aliases import Array, Json
from pyhf_neural.learning.training import across_cores
from pyhf_neural.reweight.folded.features import Scaler
from pyhf_neural.reweight.folded.learner import Labelled, Learner, Scores
from pyhf_neural.reweight.slots import ABSENT, EVENT_FOLDS

TREES, DEPTH = 200, 5
NODES = 2 ** (DEPTH + 1)
SIGNED = 0.01  # With a larger share of negative weights, the calibration also corrects each observable.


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
    folds = EVENT_FOLDS

    def __init__(self, observables: list[str], event: str | None, signed: bool = False) -> None:
        super().__init__()
        self.observables, self.event, self.signed = observables, event, signed
        self.trees: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.float64))
        self.scaler = Scaler(0)

    def header(self) -> Json:
        return {"observables": self.observables, "event": self.event, "signed": self.signed}

    def _with_fold(self, inputs: Tensor) -> Tensor:
        """The fold, followed by the observables. Without an event number, the fold comes from their bits."""
        if self.event:
            return inputs.roll(1, dims=1)
        bits = inputs.contiguous().view(torch.int32).long() % 2**32
        return torch.cat([(bits.sum(1, keepdim=True) % 1_000_003 % self.folds).float(), inputs], dim=1)

    def _votes(self, table: Tensor) -> tuple[Tensor, Tensor]:
        fold, count = table[:, 0].long(), self.trees.shape[1]
        feature, threshold, left, right, vote = self.trees.flatten(0, 2).unbind(1)
        root = (fold[:, None] * count + torch.arange(count, device=fold.device)) * NODES
        node = root
        for _ in range(DEPTH):
            goes_left = table[:, 1:].gather(1, feature.long()[node]) <= threshold[node]
            node = root + torch.where(goes_left, left.long()[node], right.long()[node])
        votes = vote[node].sum(1, keepdim=True).float()
        observables = torch.where(table == ABSENT, torch.nan, table)[:, 1:]
        return votes, torch.cat([votes, observables], dim=1) if self.signed else votes

    def forward(self, inputs: Tensor) -> Scores:
        table = self._with_fold(inputs)
        votes, summary = self._votes(table)
        return Scores(votes.expand(-1, self.folds), table[:, 0].long(), self.scaler(summary))

    def learn(self, data: Labelled, steps: int | None, seed: int) -> dict[str, list[float]]:
        table = self._with_fold(data.inputs)
        self.signed = bool((data.weight < 0).float().mean() > SIGNED)
        job = partial(_boost, table.numpy(), data.label.numpy(), data.balanced.numpy(), steps or TREES, seed)
        self.trees = torch.from_numpy(np.stack(across_cores(job, range(self.folds), label="Boosting")))
        self.scaler = Scaler.learn(self._votes(table[:: 1 + len(table) // 20_000])[1])
        return {}
