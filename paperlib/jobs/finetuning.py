"""Planning fine-tuning runs, and selecting their learning rate."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.training import (
    MILESTONES,
    PAPER_LEARNING_RATES,
    SNAPSHOT_EPOCHS,
    RunSpec,
    TrainingConfig,
)
from paperlib.config import FinetuneConfig
from paperlib.errors import PaperlibError
from paperlib.jobs import user_report
from paperlib.jobs.job import (
    COLUMN_BYTES,
    FLOAT_BYTES,
    CostEstimate,
    Job,
    JobContext,
    Plan,
    Status,
    Workload,
    format_budget,
)
from paperlib.jobs.models import resolve_models
from paperlib.stats.metrics import estimate_classification_metric
from paperlib.stats.scores import get_correctness
from paperlib.store import schema
from paperlib.store.files import Record
from paperlib.store.items import RecordKey, StoredRun
from paperlib.store.store import Store

AUTO_STEP_COUNT = 250  # as many as CIFAR-10 gets at the quick scale
HELD_OUT_FRACTION = 0.1
MAX_REFERENCE_IMAGE_COUNT = 10_000


def plan_finetuning(config: FinetuneConfig, *, models: Sequence[ModelSpec] | None = None) -> Plan:
    """Plan one job for each model, preprocessing, seed and learning rate.

    Args:
        config: The chapter's parameters.
        models: Replaces the models that `config.model` names.

    Returns:
        A plan for `run_jobs`. With `lr="pick"`, that runs a trial of each learning rate first.
    """
    return FinetunePlan(
        config, tuple(FinetuneJob(config, run) for run in list_runs(config, models))
    )


def list_runs(config: FinetuneConfig, models: Sequence[ModelSpec] | None = None) -> list[RunSpec]:
    """Return the distinct runs that `config` requests."""
    task = config.task
    training = TrainingConfig(
        learning_rate=0,
        batch_size=config.batch_size,
        train_images=task.train.limit_count(config.train_images),
        optimizer=config.optimizer,
        weight_decay=config.weight_decay,
    )
    if max(config.snapshot_steps, default=0) >= training.steps_per_epoch:
        raise PaperlibError(
            f"Parameter snapshot_steps has {max(config.snapshot_steps)}, but the first epoch ends "
            f"at step {training.steps_per_epoch}. Name steps before that."
        )
    auto_epochs = min(math.ceil(AUTO_STEP_COUNT / training.steps_per_epoch), MILESTONES[0])
    training = replace(training, epochs=auto_epochs if config.epochs == "auto" else config.epochs)
    models = resolve_models(config) if models is None else models
    runs = []
    for model, mode, seed in product(models, config.modes, config.seed):
        for rate in config.get_learning_rates(model, task):
            hyperparameters = replace(training, learning_rate=rate, seed=seed)
            runs.append(RunSpec(model, task, hyperparameters, model.get_upscaling(mode)))
    return list(dict.fromkeys(runs))


def list_clean_and_ood(config: FinetuneConfig, store: Store | None) -> list[DatasetSlice]:
    """Return the test set and the OOD datasets.

    A sample of the far OOD dataset that is in `store` replaces a download of the whole.
    """
    task = config.task
    slices = [DatasetSlice(task.test, task.test.limit_count(config.images))]
    for dataset in filter(None, (task.near_ood, *task.far_ood[:1])):
        slices.append(DatasetSlice(dataset, dataset.limit_count(config.outlier_images)))
    for sample in task.far_ood[1:]:
        far, substitute = slices[-1], replace(slices[-1], dataset=sample)
        is_needed = store and far.count <= sample.size and not store.data.hash_images(far)
        if store and is_needed and store.data.hash_images(substitute):
            slices[-1] = substitute
    return slices


def get_reference_slice(run: RunSpec, tests: Sequence[DatasetSlice]) -> DatasetSlice | None:
    """Return the training images to fit feature-based OOD scores on, if `tests` need any."""
    if not any(run.task.roles.get(images.dataset) in ("clean", "ood") for images in tests):
        return None
    return DatasetSlice(run.task.train, min(run.training.train_images, MAX_REFERENCE_IMAGE_COUNT))


@dataclass(frozen=True, eq=False)
class FinetuneJob(Job):
    """One training, and the records of its final weights."""

    config: FinetuneConfig
    run: RunSpec

    @property
    def model(self) -> ModelSpec:
        return self.run.model

    @property
    def title(self) -> str:
        return self.run.title

    def list_tests(self, store: Store | None = None) -> list[DatasetSlice]:
        """Return the images that the final weights are tested on."""
        task, config = self.run.task, self.config
        if self.run.training.held_out:
            return [self.run.held_out_slice]
        slices = list_clean_and_ood(config, store)
        if config.corruptions != "none":
            official = task.corrupted if config.corruptions == "official" else None
            corrupted = official or task.regenerated
            count = corrupted.limit_count(config.corrupted_images)
            slices += [DatasetSlice(part, count) for part in corrupted.parts]
        return slices

    def list_slices(self) -> list[DatasetSlice]:
        return [self.run.training_slice, *self.list_tests()]

    def estimate_cost(self) -> CostEstimate:
        training = self.run.training
        tested_count = sum(images.count for images in self.list_tests())
        row_bytes = COLUMN_BYTES + FLOAT_BYTES * self.run.task.train.class_count
        file_count = min(training.epochs, len(SNAPSHOT_EPOCHS) + 1)
        stored_bytes = tested_count * row_bytes
        stored_bytes += file_count * FLOAT_BYTES * self.model.parameter_count
        return CostEstimate(training.epochs * training.train_images, tested_count, stored_bytes)

    def has_files(self, store: Store) -> bool:
        for root in filter(None, (store.directory, store.shipped)):
            directory = root / schema.get_run_directory(self.run)
            if (directory / schema.HISTORY_FILENAME).exists():
                return all(
                    any(store.has_record_file(key, directory) for key in self._list_keys(images))
                    for images in self.list_tests()
                )
        return False

    def get_status(self, store: Store) -> Status:
        stored = store.find_run(self.run)
        if not stored or self._list_missing_tests(store, stored):
            return "missing"
        return "stored" if store.is_user_path(stored.directory) else "shipped"

    def find_workload(self, store: Store, recompute: bool = False) -> Workload | None:
        """Only `recompute` trains a user's finished run again. A shipped run has no weights."""
        image_size = self.run.preprocessing.crop
        stored = None if recompute else store.find_run(self.run)
        if stored:
            missing = tuple(self._list_missing_tests(store, stored))
            if not missing:
                return None
            if store.is_user_path(stored.directory):
                reference = get_reference_slice(self.run, missing)
                return Workload(
                    missing, image_size, None, reference, needs_pretrained_weights=False
                )
        attempts = store.get_partial_directory(self.run)
        filenames = (schema.CHECKPOINT_FILENAME, schema.HISTORY_FILENAME)
        is_started = any(path.name in filenames for path in attempts.glob("*/*"))
        note = "Part of it is done, and the run resumes from there." if is_started else ""
        tests = tuple(self.list_tests(store))
        return Workload(
            tests, image_size, self.run, get_reference_slice(self.run, tests), note=note
        )

    def get_lock_path(self, store: Store) -> Path:
        return Path(f"{store.get_run_directory(self.run)}.lock")

    def execute(self, context: JobContext, workload: Workload, recompute: bool) -> None:
        from paperlib.compute.device import select_device
        from paperlib.jobs.training import evaluate_run, train_run

        print(f"Running {self.title}", flush=True)
        store, device = context.store, select_device(self.config.precision, self.model.family)
        stored = None if workload.training else store.find_run(self.run)
        if stored:
            evaluate_run(store, replace(stored, spec=self.run), device, workload.tests)
        else:
            train_run(store, self.run, device, workload.tests, self.config.snapshot_steps)

    def _list_keys(self, images: DatasetSlice) -> list[RecordKey]:
        """Return the keys that satisfy `images`: the far OOD datasets are interchangeable."""
        far_ood = self.run.task.far_ood
        datasets = far_ood if images.dataset in far_ood else [images.dataset]
        return [RecordKey.for_run(self.run, dataset, images.count) for dataset in datasets]

    def _list_missing_tests(self, store: Store, stored: StoredRun) -> list[DatasetSlice]:
        return [
            images
            for images in self.list_tests(store)
            if not any(store.has_record(key, stored) for key in self._list_keys(images))
        ]


@dataclass(frozen=True, eq=False, repr=False)
class FinetunePlan(Plan):
    """Adds the trials of `lr="pick"`, and the reports on the inputs and the results."""

    config: FinetuneConfig
    jobs: tuple[FinetuneJob, ...]

    def iterate_stages(self) -> Iterator[Sequence[Job]]:
        if self.config.lr == "pick":
            print("Trials of both learning rates run first. The better then trains on all images.")
            trials = dict.fromkeys(self._get_trial(job.run) for job in self.jobs)
            yield [FinetuneJob(self.config, trial) for trial in trials]
        yield self.select_jobs()

    def select_jobs(self) -> list[FinetuneJob]:
        if self.config.lr != "pick":
            return list(self.jobs)
        return [job for job in self.jobs if self._has_best_learning_rate(job.run)]

    def report_inputs(self) -> None:
        if self.config.is_user_dataset:
            user_report.report_images(self.config, self.store)

    def report_results(self) -> None:
        for job in self.select_jobs():
            stored = self.store.find_run(job.run)
            if stored:
                self._print_summary(stored)
        if self.config.is_user_dataset:
            user_report.report_results(self.config, self.store)

    def _get_trial(self, run: RunSpec) -> RunSpec:
        held_out = int(run.training.train_images * HELD_OUT_FRACTION)
        train_images = run.training.train_images - held_out
        seed = self.config.seed[0]
        return run.replace_training(seed=seed, train_images=train_images, held_out=held_out)

    def _find_record(self, run: RunSpec, images: DatasetSlice) -> Record | None:
        stored = self.store.find_run(run)
        key = RecordKey.for_run(run, images.dataset, images.count)
        return self.store.find_largest_record(key, stored) if stored else None

    def _has_best_learning_rate(self, run: RunSpec) -> bool:
        """Compare the trials by held-out accuracy. The likelihood breaks a tie."""
        scores = {}
        for rate in PAPER_LEARNING_RATES:
            trial = self._get_trial(run).replace_training(learning_rate=rate)
            record = self._find_record(trial, trial.held_out_slice)
            if record:
                columns = record.load_columns()
                scores[rate] = (get_correctness(columns).mean(), -columns["nll"].mean())
        return run.training.learning_rate == max(scores, key=scores.__getitem__, default=None)

    def _print_summary(self, stored: StoredRun) -> None:
        run = stored.spec
        record = self._find_record(run, DatasetSlice(run.task.test, 0))
        if record:
            columns = record.load_columns()
            texts = []
            for metric in ("accuracy", "ece"):
                estimate = estimate_classification_metric(metric, columns, bins=self.config.bins)
                texts.append(f"{estimate.value:.2f}% [{estimate.low:.2f}, {estimate.high:.2f}]")
            print(
                f"{run.title}: accuracy {texts[0]}, ECE {texts[1]}, "
                f"n = {record.key.image_count:,}, after {format_budget(run.training)}."
            )
        if run.task.is_user_task:
            user_report.warn_if_underfitted(stored)
        weights_path = stored.directory / schema.WEIGHTS_FILENAME
        if weights_path.exists():
            print(f"Its weights: {weights_path}")
            if run.task.is_user_task:
                command = ["paperlib", "evaluate", str(weights_path), "IMAGES"]
                print(f"To test them on another directory, IMAGES: {shlex.join(command)}")
