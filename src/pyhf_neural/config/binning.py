"""Bins, as an analysis file gives them."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from pyhf_neural.config.base import Count, Settings

MAX_BINS = 10_000
MAX_SPECTRUM_BINS = 1000


class _Range(Settings):
    start: float
    stop: float
    count: Count = Field(le=MAX_BINS)
    log: bool = False


def _expand(bins: Any) -> Any:
    if not isinstance(bins, dict):
        return bins
    span = _Range.parse(bins)
    if span.log and min(span.start, span.stop) <= 0:
        raise ValueError("logarithmic bins need a positive start and stop")
    inner = [i / span.count for i in range(1, span.count)]
    edges = [
        span.start * (span.stop / span.start) ** f if span.log else span.start + (span.stop - span.start) * f
        for f in inner
    ]
    # Rounded, so that an edge meant to be 100 isn't 100.00000000000001.
    return [span.start, *(float(f"{edge:.14g}") for edge in edges), span.stop]


def _rising(edges: list[float]) -> list[float]:
    if any(a >= b for a, b in pairwise(edges)):
        raise ValueError("bin edges must rise")
    return edges


Edges = Annotated[
    list[float], Field(min_length=2, max_length=MAX_BINS + 1), BeforeValidator(_expand), AfterValidator(_rising)
]
