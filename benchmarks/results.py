"""Checking that paperlib and its peer agree, and formatting their times as a Markdown table."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import median

import numpy as np

HEADER = (
    "| Job | Peer | paperlib's median | Peer's median | Ratio: median (range) | Target | Result |\n"
    "|---|---|---|---|---|---|---|"
)
# The rounding differences that are accepted: in points of accuracy, and as a fraction of the loss.
FLOAT32_TOLERANCES = (0.1, 0.001)
MIXED_PRECISION_TOLERANCES = (3.0, 0.05)


class BenchmarkError(Exception):
    """A command failed, or paperlib and its peer disagree, so the job's times are invalid."""


@dataclass(frozen=True)
class Metrics:
    image_count: int
    accuracy: float  # in percent
    loss: float | None  # None for an OOD dataset


@dataclass(frozen=True)
class Usage:
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{format_number(self.seconds)} s, {format_number(self.gigabytes)} GB"


@dataclass(frozen=True)
class Row:
    job: str
    peer: str = "none"
    candidate: str = ""
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    result: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(astuple(self))} |"


def check_close(name: str, candidate: float, baseline: float, tolerance: float) -> None:
    if not math.isclose(candidate, baseline, rel_tol=0, abs_tol=tolerance):
        raise BenchmarkError(
            f"{name} is {candidate:.6g} in paperlib and {baseline:.6g} in the peer. "
            f"The tolerance is {tolerance:.2g}."
        )


def check_metrics(name: str, candidate: Metrics, baseline: Metrics, precision: str) -> None:
    """Allow one near tie to differ. The loss detects what a coarse accuracy would hide."""
    points, fraction = FLOAT32_TOLERANCES if precision == "float32" else MIXED_PRECISION_TOLERANCES
    check_close(f"The image count of {name}", candidate.image_count, baseline.image_count, 0)
    points += 100 / candidate.image_count
    check_close(f"The accuracy of {name}", candidate.accuracy, baseline.accuracy, points)
    if candidate.loss is not None:
        tolerance = fraction * max(baseline.loss, 1)
        check_close(f"The loss of {name}", candidate.loss, baseline.loss, tolerance)


def format_number(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def format_range(values: Sequence[float], unit: str) -> str:
    detail = "1 repeat"
    if len(values) > 1:
        limits = f"{format_number(min(values))} to {format_number(max(values))}"
        detail = f"{limits}, {len(values)} repeats"
    return f"{format_number(median(values))}{unit} ({detail})"


def format_result(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def create_ratio_row(
    job: str, peer: str, repeats: Sequence[tuple[float, float]], target: float, unit: str = ""
) -> Row:
    """`repeats` holds paperlib's seconds and the peer's, for the whole job or for one `unit`.

    Each ratio is taken within a repeat, so that drift in the machine's speed affects both terms.
    """
    medians = [median(seconds) for seconds in zip(*repeats, strict=True)]
    if unit:
        cells = [f"{format_number(1 / seconds)} {unit}s/s" for seconds in medians]
    else:
        cells = [f"{format_number(seconds)} s" for seconds in medians]
    ratios = [baseline / candidate for candidate, baseline in repeats]
    result = format_result(median(ratios) >= target)
    return Row(job, peer, *cells, format_range(ratios, "x"), f"{target:g}x", result)


def create_limit_row(job: str, seconds: Sequence[float], limit: float) -> Row:
    result = format_result(median(seconds) < limit)
    return Row(job, "none", format_range(seconds, " s"), target=f"under {limit:g} s", result=result)


def create_growth_row(job: str, small: Usage, large: Usage, factor: int) -> Row:
    time, memory = large.seconds / small.seconds, large.gigabytes / small.gigabytes
    return Row(
        job,
        candidate=f"{small}; then {large}",
        ratio=f"time {format_number(time)}x, memory {format_number(memory)}x",
        target=f"at most {factor}x",
        result=format_result(max(time, memory) <= factor),
    )
