"""The paper's 14 claims, and one rule that judges each on each kind of evidence."""

from paperlib.claims.definitions import CLAIMS
from paperlib.claims.verdicts import judge_claims, select_best_evidence, summarize_verdicts

__all__ = ["CLAIMS", "judge_claims", "select_best_evidence", "summarize_verdicts"]
