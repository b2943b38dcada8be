"""Judging each claim on each body of evidence."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import pandas as pd

from paperlib.analysis.frames import Row
from paperlib.claims import evidence as evidence_module
from paperlib.claims.definitions import CLAIMS, Claim
from paperlib.claims.evidence import Evidence, Kind
from paperlib.claims.rules import Comparison, Verdict, apply_bonferroni, combine_outcomes
from paperlib.config import Config
from paperlib.errors import UnknownChoiceError

CHAPTERS = tuple(dict.fromkeys(claim.chapter for claim in CLAIMS.values()))
_COLUMNS = (
    *("claim", "kind", "evidence", "verdict", "quantity", "subject", "outcome"),
    *("value", "low", "high", "corrected_low", "corrected_high", "comparison_count", "n"),
    *("claimed_low", "claimed_high", "is_as_claimed"),
)


def judge_claims(config: Config, chapter: str | None = None) -> pd.DataFrame:
    """Test the paper's claims on its published tables and on every stored record.

    A claim is a set of comparisons, each of which places an estimate in a region. Proxy datasets
    are used only for a claim that no real dataset tests. No prediction is computed.

    Args:
        config: Any result of `load_config`. `bins` and `draws` apply.
        chapter: A notebook's name, such as `"imagenet_shift"`, to judge only its claims.

    Returns:
        One row for each comparison of each `claim` on each body of `evidence` that tests it.
        `kind` is `"published"`, `"reproduced"` or `"related"`, and within a kind the evidence
        closest to the paper's setting comes first. `low` and `high` are the 95% interval, and
        `corrected_low` and `corrected_high` are Bonferroni-corrected for `comparison_count`
        comparisons. `outcome` tells whether the corrected interval lies between `claimed_low` and
        `claimed_high`, and `verdict` combines the outcomes of that claim and evidence.
    """
    if chapter not in (None, *CHAPTERS):
        raise UnknownChoiceError("chapter", chapter, CHAPTERS)
    loaders = {
        "cifar_finetune": evidence_module.load_finetune_evidence,
        "finetune_dynamics": evidence_module.load_snapshot_evidence,
        "embeddings": evidence_module.load_embedding_evidence,
    }

    @cache
    def load_evidence(loader_name: str | None) -> list[Evidence]:
        if loader_name:
            return list(loaders[loader_name](config))
        with_ood = chapter in (None, "imagenet_o")
        return list(evidence_module.load_imagenet_evidence(config, with_ood))

    rows: list[Row] = []
    for number, claim in CLAIMS.items():
        if chapter in (None, claim.chapter):
            bodies = load_evidence(claim.chapter if claim.chapter in loaders else None)
            for evidence, comparisons in _select_evidence(claim, bodies):
                rows += _judge_comparisons(number, evidence, comparisons)
    verdicts = pd.DataFrame(rows, columns=list(_COLUMNS))
    verdicts.attrs["chapter"] = chapter
    return verdicts


def summarize_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Reduce comparisons to one verdict for each claim and body of evidence.

    Args:
        verdicts: A frame from `judge_claims`.

    Returns:
        One row for each claim and evidence, with the claim's `text`, `source`, `criterion` and
        `chapter`, the `verdict`, and the numbers of comparisons that are `supported`,
        `contradicted`, `inconclusive` and `not_tested`. `as_claimed` counts the point estimates in
        their claimed region. A kind of evidence that does not test a claim gets one row that says
        `"not tested"`. `is_primary` marks the first row of each claim and kind.
    """
    rows = []
    for number, claim in CLAIMS.items():
        if verdicts.attrs.get("chapter") not in (None, claim.chapter):
            continue
        described = {"claim": number, "text": claim.text, "source": claim.source}
        described |= {"criterion": claim.criterion, "chapter": claim.chapter}
        for kind in Kind:
            of_kind = verdicts[(verdicts["claim"] == number) & (verdicts["kind"] == kind)]
            groups = list(of_kind.groupby("evidence", sort=False)) or [("", of_kind)]
            for index, (label, group) in enumerate(groups):
                row = described | {"kind": kind.value, "evidence": label, "is_primary": index == 0}
                row["verdict"] = next(iter(group["verdict"]), Verdict.NOT_TESTED.value)
                row |= {v.name.lower(): int((group["outcome"] == v).sum()) for v in Verdict}
                rows.append(row | {"as_claimed": int(group["is_as_claimed"].sum())})
    return pd.DataFrame(rows)


def select_best_evidence(summary: pd.DataFrame) -> pd.DataFrame:
    """Select, for each claim, the verdict that a chapter's answer follows.

    That is the reproduction's if it decides the claim, and otherwise that of the related experiment
    closest to the paper's setting. The paper's own tables are never selected.

    Args:
        summary: A frame from `summarize_verdicts`.

    Returns:
        One of its rows for each claim, indexed by the claim's number.
    """
    primary = summary[summary["is_primary"]].set_index("claim")
    reproduced = primary[primary["kind"] == Kind.REPRODUCED]
    related = primary[primary["kind"] == Kind.RELATED]
    is_decided = reproduced["verdict"].isin([Verdict.SUPPORTED, Verdict.CONTRADICTED])
    return reproduced.where(
        is_decided | (related["verdict"] == Verdict.NOT_TESTED), related, axis=0
    )


def _select_evidence(
    claim: Claim, bodies: Sequence[Evidence]
) -> Iterator[tuple[Evidence, list[Comparison]]]:
    """Yield the bodies that test `claim`, except repeats and superseded proxy datasets."""
    reproduced: list[Comparison] = []
    has_real_result = False
    for evidence in bodies:
        if evidence.is_proxy and has_real_result:
            continue
        comparisons = list(claim.list_comparisons(evidence))
        tested = [comparison for comparison in comparisons if comparison.estimate]
        if all(comparison in reproduced for comparison in tested):
            continue
        if evidence.kind == Kind.REPRODUCED:
            reproduced = tested
        has_real_result |= evidence.is_paired and not evidence.is_proxy
        yield evidence, comparisons


def _judge_comparisons(
    number: int, evidence: Evidence, comparisons: Sequence[Comparison]
) -> Iterator[Row]:
    corrected = apply_bonferroni(comparisons)
    pairs = list(zip(comparisons, corrected, strict=True))
    outcomes = [comparison.region.judge_estimate(estimate) for comparison, estimate in pairs]
    subjects = [comparison.subject for comparison in comparisons]
    verdict = combine_outcomes(outcomes, subjects, CLAIMS[number].is_existential)
    for (comparison, widened), outcome in zip(pairs, outcomes, strict=True):
        region, estimate = comparison.region, comparison.estimate
        row: Row = {
            "claim": number,
            "kind": evidence.kind.value,
            "evidence": evidence.label,
            "verdict": verdict.value,
            "quantity": comparison.quantity,
            "subject": comparison.subject,
            "outcome": outcome.value,
            "comparison_count": len(comparisons),
            "claimed_low": region.low,
            "claimed_high": region.high,
            "is_as_claimed": region.contains(estimate.value if estimate else math.nan),
        }
        if estimate and widened:
            row |= {"value": estimate.value, "low": estimate.low, "high": estimate.high}
            row |= {"corrected_low": widened.low, "corrected_high": widened.high, "n": estimate.n}
        yield row
