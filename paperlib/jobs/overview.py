"""The output of `paperlib plan`: job states, sizes, and times from measured throughput."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from paperlib.catalog.models import IMAGENET_MODELS, ModelSpec
from paperlib.jobs.groups import JobGroup
from paperlib.jobs.job import Job
from paperlib.jobs.sweep import Sweep


@dataclass(frozen=True)
class Throughput:
    """Images per second at 224 pixels."""

    inference: float
    training: float


type Measurements = dict[str, Throughput]  # by model name

H100_THROUGHPUT = {
    "vit_b16": Throughput(7247, 2112),
    "vit_l16": Throughput(2753, 782),
    "convnext_b": Throughput(3460, 1104),
    "resnet50": Throughput(8996, 3538),
    "bit_r50x1": Throughput(4053, 1699),
    "bit_r101x3": Throughput(774, 344),
}
TWO_CORE_THROUGHPUT = {"vit_b16": Throughput(4.6, 1.5)}  # float32
BASIS = (
    f"Basis: images per second, measured on one H100 in float16 for {', '.join(H100_THROUGHPUT)}. "
    "Other models are scaled by multiply-adds from the nearest of those in their family, and IG "
    "and SWSL from resnet50. The CPU time scales ViT-B/16's float32 throughput likewise. Decoding "
    "images, loading weights and t-SNE are excluded, and a partly finished job counts in full."
)


def estimate_group_seconds(
    group: JobGroup, measurements: Measurements = H100_THROUGHPUT
) -> dict[Job, float]:
    """Return the duration of each job. Only the first trains: the others use its weights."""
    durations = {}
    for job in group.jobs:
        reference = _select_reference_model(job.model, measurements)
        throughput, cost = measurements[reference.name], job.estimate_cost()
        seconds = cost.tested_image_count / throughput.inference
        if job is group.jobs[0]:
            seconds += cost.trained_image_count / throughput.training
        durations[job] = seconds * job.model.gmacs / reference.gmacs
    return durations


def format_overview(sweep: Sweep) -> str:
    """Return each job's state, judged by file names, and the resources that the others need."""
    gpu_seconds: dict[Job, float] = {}
    cpu_seconds: dict[Job, float] = {}
    for group in sweep.groups:
        gpu_seconds |= estimate_group_seconds(group)
        cpu_seconds |= estimate_group_seconds(group, TWO_CORE_THROUGHPUT)
    jobs = sweep.jobs
    pending = [job for job in jobs if not job.has_files(sweep.store)]

    lines = [f"Scale: {sweep.scale}.", "", f"{'State':<7}{'One H100':>10}  Job"]
    for job in jobs:
        if job in pending:
            lines.append(f"{'to do':<7}{_format_seconds(gpu_seconds[job]):>10}  {job.title}")
        else:
            lines.append(f"{'stored':<17}  {job.title}")
    lines += ["", format_job_counts(len(jobs), len(pending))]
    if len(pending) < len(jobs):
        lines.append("That is judged by file names. `paperlib run` also verifies the contents.")
    if not pending:
        return "\n".join(lines)

    stored_bytes = sum(job.estimate_cost().stored_bytes for job in pending)
    durations = [gpu_seconds[job] for job in pending]
    lines += [
        "",
        *_format_missing_inputs(sweep, pending),
        f"The jobs add about {_format_bytes(stored_bytes)} to "
        f"{_format_free_space(sweep.store.directory)}.",
        "",
        f"Time: about {_format_seconds(sum(durations))} on one H100, of which the longest job "
        f"takes {_format_seconds(max(durations))}. On two CPU cores, about "
        f"{_format_seconds(sum(cpu_seconds[job] for job in pending))}.",
        BASIS,
    ]
    return "\n".join(lines)


def format_job_counts(job_count: int, pending_count: int) -> str:
    """Return the line that counts all, finished and unfinished jobs."""
    return f"Jobs: {job_count}. Stored: {job_count - pending_count}. To do: {pending_count}."


def _select_reference_model(model: ModelSpec, measurements: Measurements) -> ModelSpec:
    measured = [IMAGENET_MODELS[name] for name in measurements]
    same_family = [other for other in measured if other.family == model.family]
    resnets = [other for other in measured if other.name == "resnet50"]
    candidates = same_family or resnets or measured
    return min(candidates, key=lambda other: abs(math.log(other.gmacs / model.gmacs)))


def _format_missing_inputs(sweep: Sweep, jobs: Sequence[Job]) -> list[str]:
    missing_inputs = sweep.list_missing_inputs(jobs)
    if not missing_inputs:
        return ["No datasets or weights are missing."]
    lines = [f"{'Download':>9}{'On disk':>10}  Missing"]
    for item in missing_inputs:
        sizes = f"{_format_bytes(item.download_bytes):>9}{_format_bytes(item.disk_bytes):>10}"
        lines.append(f"{sizes}  {item.label}")
    download_bytes = sum(item.download_bytes for item in missing_inputs if not item.manual_steps)
    disk_bytes = sum(item.disk_bytes for item in missing_inputs)
    return [
        *lines,
        "",
        *(item.manual_steps for item in missing_inputs if item.manual_steps),
        f"`paperlib fetch` downloads {_format_bytes(download_bytes)}. All of the above takes "
        f"{_format_bytes(disk_bytes)}: datasets in {_format_free_space(sweep.store.data.path)}, "
        "and weights mostly in the Hugging Face cache.",
    ]


def _format_free_space(directory: Path) -> str:
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return f"{directory} ({_format_bytes(shutil.disk_usage(existing).free)} free)"


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 1e6 else f"{seconds / 86400:,.0f} days"
