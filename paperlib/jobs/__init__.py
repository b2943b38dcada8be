"""Planning which records a chapter needs, and computing those that are missing."""

from paperlib.jobs.finetuning import FinetuneJob, plan_finetuning
from paperlib.jobs.inference import InferenceJob, plan_inference
from paperlib.jobs.job import CostEstimate, Job, Plan
from paperlib.jobs.models import resolve_models
from paperlib.jobs.runner import JobsFailedError, run_jobs
from paperlib.jobs.sizes import recount_model_sizes
from paperlib.jobs.smoke import prepare_smoke_data
from paperlib.jobs.snapshots import SnapshotJob, plan_snapshots

__all__ = [
    "CostEstimate",
    "FinetuneJob",
    "InferenceJob",
    "Job",
    "JobsFailedError",
    "Plan",
    "SnapshotJob",
    "plan_finetuning",
    "plan_inference",
    "plan_snapshots",
    "prepare_smoke_data",
    "recount_model_sizes",
    "resolve_models",
    "run_jobs",
]
