"""Expected yields with their uncertainties, by linear propagation of a covariance."""

import numpy as np

from pyhf_neural.aliases import Array, Json
from pyhf_neural.fitting.hessian import BlockCovariance
from pyhf_neural.fitting.model import BinnedModel


def channel_yields(model: BinnedModel, x: Array, covariance: BlockCovariance) -> dict[str, Json]:
    """By channel: each sample's yields, their total, and the uncertainties of the total and of the sums over bins."""
    rates, point = model.rates, model.rates.at(x[None])
    slopes, blocks = rates.slopes(point), rates.blocks
    # A factor of exactly 0 was evaluated as a tiny one.
    by_sample = np.where(abs(point.rate[0]) < 1e-40, 0, point.rate[0])
    wide, own = slopes.wide[0], slopes.own[0]
    errors, result = np.sqrt(covariance.of_bins(wide.sum(axis=1), own.sum(axis=2))), {}
    for name, channel in model.channels.items():
        local = np.zeros((rates.samples, *blocks.index.shape))
        local[:, blocks.block[channel.bins]] = own[channel.bins].transpose(2, 0, 1)
        gradients = blocks.join(wide[channel.bins].sum(axis=0), local)
        gradients = np.concatenate([gradients, gradients.sum(axis=0, keepdims=True)])
        sums = np.sqrt(abs((covariance.times(gradients) * gradients).sum(axis=1))).tolist()
        result[name] = {
            "samples": dict(zip(channel.samples, by_sample[channel.bins].T.tolist(), strict=False)),
            "total": by_sample[channel.bins].sum(axis=1).tolist(),
            "uncertainty": errors[channel.bins].tolist(),
            "sum_uncertainty": sums[-1],
            "sample_uncertainties": dict(zip(channel.samples, sums, strict=False)),
        }
    return result
