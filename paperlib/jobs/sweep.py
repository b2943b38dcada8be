"""Selecting the jobs that reproduce the paper, for `paperlib plan`, `fetch` and `run`."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from paperlib.catalog import models
from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.models import ModelSpec
from paperlib.config import (
    Config,
    FinetuneConfig,
    InferenceConfig,
    SnapshotConfig,
    load_config,
    split_list,
)
from paperlib.data.fetch import MissingInput, list_missing_inputs
from paperlib.errors import PaperlibError, UnknownChoiceError
from paperlib.jobs.finetuning import FinetuneJob, plan_finetuning
from paperlib.jobs.groups import JobGroup
from paperlib.jobs.inference import plan_inference
from paperlib.jobs.job import Job
from paperlib.jobs.snapshots import SnapshotJob, plan_snapshots
from paperlib.paths import get_data_directory, get_store_directory
from paperlib.store.store import Store, open_store

INFERENCE_ROLES = {"imagenet_shift": ("clean", "shift"), "imagenet_o": ("clean", "ood")}
CHAPTERS = (*INFERENCE_ROLES, "cifar_finetune", "finetune_dynamics", "embeddings")
# The others have a command-line option of their own, or do not affect what is stored.
PARAMETERS = [
    name
    for name in SnapshotConfig.model_fields
    if name not in ("scale", "model", "seed", "compute", "recompute", "draws", "bins", "outliers")
]


@dataclass(frozen=True)
class Sweep:
    """The selected jobs, grouped by their dependencies."""

    scale: str
    store: Store
    groups: tuple[JobGroup, ...]

    @property
    def jobs(self) -> list[Job]:
        return [job for group in self.groups for job in group.jobs]

    def list_missing_inputs(self, jobs: Sequence[Job]) -> list[MissingInput]:
        """Return the datasets and weights that `jobs` lack. The smoke scale generates its own."""
        if self.store.catalog.is_smoke:
            return []
        datasets = [dataset for job in jobs for dataset in job.list_datasets()]
        return list_missing_inputs(datasets, [job.model for job in jobs], self.store.data)


def plan_sweep(
    scale: str = "paper",
    chapter: str | None = None,
    model: str | None = None,
    seed: str = "0",
    parameters: Iterable[tuple[str, str]] = (),
) -> Sweep:
    """Return the paper's jobs that pass the filters, without opening any image or weights.

    Args:
        scale: "paper", "quick" or "smoke".
        chapter: Names from CHAPTERS with commas between. None means all.
        model: Catalog names with commas between. None means the paper's models.
        seed: The seeds of fine-tuning, with commas between.
        parameters: Pairs of a name from PARAMETERS and its value.
    """
    arguments: dict[str, Any] = dict(parameters)
    for name in arguments:
        if name not in PARAMETERS:
            raise UnknownChoiceError("parameter", name, PARAMETERS)
    planner = _SweepPlanner(arguments | {"scale": scale, "seed": seed}, model)
    chapters = _parse_names("chapter", chapter, CHAPTERS) or CHAPTERS

    jobs = planner.plan_inference_jobs(chapters)
    if "cifar_finetune" in chapters:
        jobs += planner.plan_finetuning_jobs()
    if "finetune_dynamics" in chapters and planner.config.dataset == CIFAR10.name:
        jobs += planner.plan_snapshot_jobs("snapshot", models.TABLE_3_MODELS)
    if "embeddings" in chapters:
        jobs += planner.plan_snapshot_jobs("embedding", models.FIGURE_1_MODELS)
    if not jobs:
        raise PaperlibError(
            "The paper has no job for these models in these chapters. Remove --model or --chapter."
        )
    return Sweep(planner.config.scale, open_store(planner.catalog), _group_jobs(jobs))


class _SweepPlanner:
    """Calls the chapters' planners once per model, so that no job depends on the model filter."""

    def __init__(self, arguments: dict[str, Any], model_filter: str | None) -> None:
        self.arguments = arguments
        self.config = load_config(SnapshotConfig, arguments)
        self.catalog = self.config.catalog
        valid_names = {**self.catalog.pretrained_models, **self.catalog.imagenet_models}
        self.model_names = _parse_names("model", model_filter, valid_names)

    def plan_inference_jobs(self, chapters: Collection[str]) -> list[Job]:
        roles = {role for chapter in chapters for role in INFERENCE_ROLES.get(chapter, ())}
        jobs: list[Job] = []
        if not roles:
            return jobs
        candidates = self.catalog.imagenet_models.values()
        for model in self._select_models(candidates, models.PAPER_MODELS, models.ADDED_MODELS):
            config = self._load_config(InferenceConfig, model)
            jobs += plan_inference(config, roles, models=[model], inspect_data=False).jobs
        return jobs

    def plan_finetuning_jobs(self) -> list[Job]:
        has_one_task = "dataset" in self.arguments or self.catalog.is_smoke
        defaults = {"lr": "both"} if self.config.scale == "paper" else {}
        selected_models = self._select_models(
            self.catalog.pretrained_models.values(),
            models.PAPER_PRETRAINED_MODELS,
            models.ADDED_MODELS,
        )
        jobs: list[Job] = []
        for dataset in [self.config.dataset] if has_one_task else self.catalog.tasks:
            for model in selected_models:
                config = self._load_config(FinetuneConfig, model, dataset=dataset, **defaults)
                jobs += plan_finetuning(config, models=[model]).jobs
        return jobs

    def plan_snapshot_jobs(
        self, experiment: Literal["snapshot", "embedding"], paper_models: Sequence[ModelSpec]
    ) -> list[Job]:
        jobs: list[Job] = []
        for model in self._select_models(self.catalog.pretrained_models.values(), paper_models):
            config = self._load_config(SnapshotConfig, model)
            jobs += plan_snapshots(config, experiment, models=[model], inspect_data=False).jobs
        return jobs

    def _select_models(
        self,
        catalog_models: Iterable[ModelSpec],
        paper_models: Sequence[ModelSpec],
        optional_models: Sequence[ModelSpec] = (),
    ) -> list[ModelSpec]:
        """Apply the model filter, which alone can add `optional_models`."""
        if self.catalog.is_smoke:
            paper_models, optional_models = list(catalog_models), ()
        if not self.model_names:
            return list(paper_models)
        candidates = (*paper_models, *optional_models)
        return [model for model in candidates if model.name in self.model_names]

    def _load_config[C: Config](self, config_type: type[C], model: ModelSpec, **defaults: str) -> C:
        return load_config(config_type, defaults | self.arguments, model=model.name)


def _group_jobs(jobs: Sequence[Job]) -> tuple[JobGroup, ...]:
    """Put each snapshot job after the fine-tuning job whose weights it uses, if there is one."""
    finetuning_jobs = [job for job in jobs if isinstance(job, FinetuneJob)]
    groups: dict[Job, list[Job]] = {}
    for job in jobs:
        first_job = job
        if isinstance(job, SnapshotJob):
            first_job = next(filter(job.uses_weights_of, finetuning_jobs), job)
        groups.setdefault(first_job, []).append(job)
    directories = get_data_directory(), get_store_directory()
    return tuple(JobGroup(tuple(members), *directories) for members in groups.values())


def _parse_names(option: str, text: str | None, valid_names: Collection[str]) -> tuple[str, ...]:
    """Return the names in a filter. No filter, or "all", gives an empty tuple."""
    if text is None:
        return ()
    names = split_list(text.lower()) or (text,)
    for name in names:
        if name not in (*valid_names, "all"):
            raise UnknownChoiceError(option, name, [*valid_names, "all"])
    return () if "all" in names else names
