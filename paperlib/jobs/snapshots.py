"""Planning the evaluation of a model before fine-tuning and in its first epochs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.training import RunSpec
from paperlib.config import SnapshotConfig
from paperlib.errors import PaperlibError, UnknownChoiceError, warn_once
from paperlib.jobs.finetuning import FinetuneJob, list_clean_and_ood, list_runs
from paperlib.jobs.job import (
    COLUMN_BYTES,
    FLOAT_BYTES,
    MAX_OUTPUT_WIDTH,
    CostEstimate,
    Job,
    JobContext,
    Plan,
    Status,
    Workload,
)
from paperlib.jobs.smoke import open_prepared_store
from paperlib.store import schema
from paperlib.store.items import SnapshotManifest, StoredRun
from paperlib.store.store import Store


def plan_snapshots(
    config: SnapshotConfig,
    experiment: Literal["snapshot", "embedding"] = "snapshot",
    *,
    models: Sequence[ModelSpec] | None = None,
    inspect_data: bool = True,
) -> Plan:
    """Plan one job for the first epochs of each run that `config` requests.

    Args:
        config: The chapter's parameters.
        experiment: "snapshot" classifies the test set and ImageNet's images of its classes.
            "embedding" projects the embeddings of the test set and the OOD datasets with t-SNE.
        models: Replaces the models that `config.model` names.
        inspect_data: Whether to select among the datasets that are present. Otherwise the plan
            names the official ones.

    Returns:
        A plan for `run_jobs`.
    """
    if experiment not in ("snapshot", "embedding"):
        raise UnknownChoiceError("experiment", experiment, ("snapshot", "embedding"))
    runs = list_runs(config, models)
    store = open_prepared_store(config) if inspect_data else None
    is_joint = experiment == "embedding"
    slices = list_clean_and_ood(config, store) if is_joint else _list_mapped_slices(config, store)
    jobs = []
    for run in runs:
        steps = {epoch * run.training.steps_per_epoch for epoch in range(config.last_epoch + 1)}
        if not is_joint:
            steps.update(config.snapshot_steps)
        truncated = run.truncate_epochs()
        jobs.append(SnapshotJob(config, truncated, tuple(sorted(steps)), tuple(slices), is_joint))
    return Plan(config, tuple(jobs))


def _list_mapped_slices(config: SnapshotConfig, store: Store | None) -> list[DatasetSlice]:
    """Return the test set, and the mapped images of the first ImageNet dataset that is present."""
    task = config.task
    if not task.mapped:
        raise PaperlibError(f"ImageNet has no mapping to {task.label}. Make dataset 'cifar10'.")

    def create_slice(dataset: DatasetSpec) -> DatasetSlice:
        return DatasetSlice(dataset, dataset.limit_count(config.images))

    for dataset in task.mapped:  # the whole validation set, its unbiased subset, the biased sample
        if not store or store.data.hash_images(create_slice(dataset)):
            versions = [other for other in task.mapped if other.parent == dataset.parent]
            return [create_slice(dataset) for dataset in (task.test, *versions)]
    if store and config.compute:
        warn_once(f"ImageNet is not in {store.data.path}, so new snapshots are not tested on it.")
    return [create_slice(task.test)]


@dataclass(frozen=True, eq=False)
class SnapshotJob(Job):
    """The records of one training's weights after each of `steps`."""

    config: SnapshotConfig
    run: RunSpec  # truncated to its first epochs
    steps: tuple[int, ...]  # sorted, and starting at 0
    slices: tuple[DatasetSlice, ...]
    is_joint: bool  # the slices' embeddings get one t-SNE projection

    @property
    def model(self) -> ModelSpec:
        return self.run.model

    @property
    def title(self) -> str:
        return f"{'embeddings' if self.is_joint else 'snapshots'} of {self.run.title}"

    @property
    def replay(self) -> RunSpec | None:
        """The shortest training that has these snapshots."""
        return self.run.truncate_epochs(self.config.last_epoch) if self.steps[-1] else None

    def uses_weights_of(self, job: FinetuneJob) -> bool:
        """Return whether `job` stores the snapshots, which makes a replay unnecessary."""
        return self._is_same_training(job.run) and job.run.training.step_count >= self.steps[-1]

    def list_slices(self) -> list[DatasetSlice]:
        return [*self.slices, self.run.training_slice] if self.replay else list(self.slices)

    def estimate_cost(self) -> CostEstimate:
        """The trained images are those of the replay, which `uses_weights_of` can rule out."""
        trained_count = self.run.training.count_images_seen(self.steps[-1])
        tested_count = len(self.steps) * sum(images.count for images in self.slices)
        stored_bytes = tested_count * (COLUMN_BYTES + FLOAT_BYTES * MAX_OUTPUT_WIDTH)
        return CostEstimate(trained_count, tested_count, stored_bytes)

    def has_files(self, store: Store) -> bool:
        def has_step(manifest: SnapshotManifest, step: int) -> bool:
            if self.is_joint:
                count = sum(images.count for images in self.slices)
                keys = [manifest.get_key(step, d, count) for d in self.run.task.joint_datasets]
                return any(map(store.has_record_file, keys))
            keys = [manifest.get_key(step, s.dataset, s.count) for s in self.slices]
            return all(map(store.has_record_file, keys))

        for manifest in filter(self._covers_steps, store.list_manifests(check_inputs=False)):
            if all(has_step(manifest, step) for step in self.steps):
                return True
        return False

    def get_status(self, store: Store) -> Status:
        for manifest in store.list_manifests(check_inputs=False):
            if self._covers_steps(manifest) and self._is_complete(manifest, store):
                is_user_manifest = (store.directory / schema.get_manifest_path(manifest)).exists()
                return "stored" if is_user_manifest else "shipped"
        return "missing"

    def find_workload(self, store: Store, recompute: bool = False) -> Workload | None:
        if not recompute and self.get_status(store) != "missing":
            return None
        tests, image_size = self.slices * len(self.steps), self.run.preprocessing.crop
        if not self.replay or self.find_source_run(store):
            return Workload(tests, image_size)
        note = "This replays the first epochs, since no stored run has these weights."
        return Workload(tests, image_size, self.replay, note=note)

    def get_lock_path(self, store: Store) -> Path:
        # All of a model's runs share the records of step 0.
        return store.directory / schema.SNAPSHOTS_DIRECTORY / f"{self.model.name}.lock"

    def execute(self, context: JobContext, workload: Workload, recompute: bool) -> None:
        from paperlib.jobs.snapshot_records import evaluate_snapshots

        evaluate_snapshots(self, context.store, recompute)

    def find_source_run(self, store: Store) -> StoredRun | None:
        """Return a user's run or replay that has the weights of every step."""
        for is_replay in (False, True):
            for stored in store.list_runs(is_replay, source="user"):
                names = [schema.get_weights_filename(stored.spec.training, s) for s in self.steps]
                has_weights = all((stored.directory / name).exists() for name in names[1:])
                if has_weights and self._is_same_training(stored.spec):
                    return stored
        return None

    def list_projections(
        self, store: Store, manifest: SnapshotManifest, step: int
    ) -> set[tuple[DatasetSlice, ...]]:
        """Return the images of each stored t-SNE projection of `step`."""
        projections = set()
        for dataset in self.run.task.joint_datasets:
            for record in store.iter_records(manifest.get_key(step, dataset)):
                projections.add(record.load_slices())
        return projections

    def _is_same_training(self, run: RunSpec) -> bool:
        """Compare paths, since the stored spec of a timm id may differ in unhashed fields."""
        return schema.get_run_directory(run.truncate_epochs()) == schema.get_run_directory(self.run)

    def _covers_steps(self, manifest: SnapshotManifest) -> bool:
        return self._is_same_training(manifest.run) and set(self.steps) <= set(manifest.digests)

    def _is_complete(self, manifest: SnapshotManifest, store: Store) -> bool:
        if store.find_stale_input(manifest.provenance, self.model, [self.run.training_slice]):
            return False
        if not self.is_joint:
            return all(
                store.has_record(manifest.get_key(step, images.dataset, images.count))
                for step, images in product(self.steps, self.slices)
            )
        # Only the counts are compared, since the far OOD datasets are interchangeable.
        projections = [self.list_projections(store, manifest, step) for step in self.steps]
        for slices in set.intersection(*projections):
            if all(a.count >= b.count for a, b in zip(slices, self.slices, strict=True)):
                return True
        return False
