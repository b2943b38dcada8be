"""`paperlib plan` and `paperlib run` on real jobs."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from paperlib.catalog import smoke
from paperlib.catalog.training import get_published_learning_rate
from paperlib.cli.main import main
from paperlib.data.weights import get_local_weights_path
from paperlib.jobs import FinetuneJob, InferenceJob, SnapshotJob
from paperlib.jobs.groups import parse_group, serialize_group
from paperlib.jobs.overview import H100_THROUGHPUT, estimate_group_seconds
from paperlib.jobs.sweep import plan_sweep
from paperlib.paths import get_store_directory
from paperlib.store import schema
from paperlib.store.items import RecordKey

SHIFT = ("--scale", "smoke", "--chapter", "imagenet_shift")
INFERENCE_IMAGE_COUNT = 50_000 + 30_000 + 7_500 + 10_000 + 2_000


@pytest.fixture(autouse=True)
def hide_gpus_and_scheduler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def invoke_command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_default_sweep_is_the_papers():
    sweep = plan_sweep()
    assert Counter(map(type, sweep.jobs)) == {InferenceJob: 17, FinetuneJob: 48, SnapshotJob: 3}
    assert len({group.name for group in sweep.groups}) == 17 + 48
    assert all(group.jobs[0].run.training.is_paper_budget for group in sweep.groups[17:])
    dependencies = [(g.jobs[0].run, job) for g in sweep.groups for job in g.jobs[1:]]
    assert len(dependencies) == 3
    for run, job in dependencies:
        assert (run.model, run.task.name) == (job.model, "cifar10")
        assert run.training.learning_rate == get_published_learning_rate(run.model, run.task)


def test_groups_survive_json_and_keep_their_names_under_a_model_filter():
    groups = plan_sweep().groups
    for group in groups:
        parsed = parse_group(serialize_group(group))
        assert parsed.name == group.name
        assert [vars(job) for job in parsed.jobs] == [vars(job) for job in group.jobs]
    filtered_names = {group.name for group in plan_sweep(model="vit_l16").groups}
    assert len(filtered_names & {group.name for group in groups}) == 5


def test_filters_select_jobs():
    (job,) = plan_sweep(model="IG_resnext101_32x48d", chapter="imagenet_o").jobs
    assert job.title == "ig_resnext101_32x48d on imagenet, imagenet_o"
    sweep = plan_sweep(model="vit_l16_21k", seed="1,2", parameters=[("dataset", "cifar100")])
    assert [job.run.training.seed for job in sweep.jobs] == [1, 1, 2, 2]
    sweep = plan_sweep(model="resnet18", parameters=[("optimizer", "adamw"), ("lr", "1e-4")])
    assert [job.run.training.optimizer for job in sweep.jobs[1:]] == ["adamw"] * 2


def test_estimates_scale_the_measured_throughput():
    def estimate_seconds(**filters):
        groups = plan_sweep(**filters).groups
        return [seconds for group in groups for seconds in estimate_group_seconds(group).values()]

    vit_b, vit_l = H100_THROUGHPUT["vit_b16"], H100_THROUGHPUT["vit_l16"]
    inference, training, *_ = estimate_seconds(model="vit_b16")
    assert inference == pytest.approx(INFERENCE_IMAGE_COUNT / vit_b.inference)
    tested_count = 77 * 10_000 + 26_032
    assert training == pytest.approx(60 * 50_000 / vit_b.training + tested_count / vit_b.inference)
    (larger,) = estimate_seconds(model="bit_r152x4")
    reference = INFERENCE_IMAGE_COUNT / H100_THROUGHPUT["bit_r101x3"].inference
    assert larger == pytest.approx(reference * 182.8 / 69.5)

    (with_replay,) = estimate_seconds(chapter="embeddings")
    options = {"model": "vit_l16", "parameters": [("lr", "published"), ("dataset", "cifar10")]}
    _, without_replay = estimate_seconds(chapter="cifar_finetune,embeddings", **options)
    assert with_replay - without_replay == pytest.approx(2 * 50_000 / vit_l.training)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--model", "vit"], "Unknown model 'vit'. Valid names:"),
        (["plan", "--model", ""], "Unknown model ''"),
        (["plan", "--chapter", "cifar"], "cifar_finetune"),
        (["fetch", "--scale", "huge"], "Unknown scale"),
        (["plan", "--seed", "x"], "Parameter seed is 'x'"),
        (["plan", "-p", "recompute", "true"], "Unknown parameter 'recompute'"),
        (["plan", "-p", "dataset", "."], "dataset is a directory, which only"),
        (["plan", "-p", "lr", "pick"], "lr is 'pick', which only"),
        (["plan", "--model", "vit_b16", "--chapter", "embeddings"], "no job"),
        (["run", "--time", "60"], "--time applies to Slurm"),
        (["run", "--slurm", "--partition", "a\nb"], "one line"),
        (["run", "--slurm", *SHIFT], "Slurm's commands are not on PATH"),
    ],
)
def test_invalid_input_is_explained(arguments, message):
    result = invoke_command(*arguments)
    assert result.exit_code == 1
    assert message in result.output


def test_unwritable_store_is_explained():
    get_store_directory().touch()
    assert "Set PAPERLIB_STORE" in invoke_command("run", "--model", "bit_r50x1").output


def test_plan_reads_a_full_store_by_file_names_only(tmp_path):
    sweep = plan_sweep(chapter="imagenet_shift,imagenet_o,cifar_finetune")
    for job in sweep.jobs:
        if isinstance(job, InferenceJob):
            keys, paths = job.keys, []
        else:
            keys = [RecordKey.for_run(job.run, s.dataset, s.count) for s in job.list_tests()]
            paths = [sweep.store.get_run_directory(job.run) / schema.HISTORY_FILENAME]
        for path in [*paths, *map(sweep.store.get_record_path, keys)]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    path.unlink()  # one corruption-severity pair of one run
    script = (
        "import hashlib, socket, sys; from paperlib.cli.main import main\n"
        "del hashlib.file_digest; socket.socket.connect = None\n"
        "main(['plan'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert "Jobs: 68. Stored: 64. To do: 4." in output
    assert "ImageNet is gated" in output
    assert "ViT-L/16-21k weights" in output
    assert "ImageNet-R" not in output  # no unfinished job needs it


def test_missing_inputs_fail_their_jobs_and_no_others(smoke_directory):
    data_directory = smoke_directory / "data"
    get_local_weights_path(smoke.VIT, data_directory).unlink()
    shutil.rmtree(data_directory / smoke.BENCHMARK.clean[0].directory)
    shutil.rmtree(data_directory / smoke.TASK.near_ood.directory)
    result = invoke_command("run", "--scale", "smoke", "--model", "smoke_vit,smoke_cnn")
    assert result.exit_code == 1
    summary = result.output.partition("These jobs failed")[2]
    assert "The weights of Smoke ViT are absent. Run `paperlib fetch`" in summary
    assert "Smoke clean is not in" in summary
    assert "Smoke outliers is not in" in summary
    assert "It needs the weights of smoke_vit on" in summary
    assert len(list(get_store_directory().rglob("*.npz"))) == 3  # the CNN on the other datasets

    result = invoke_command("run", "--scale", "smoke", "--chapter", "finetune_dynamics")
    assert "Stored: 0 of 2" in result.output  # the chapter would continue without the clean images


def test_stores_merge_by_copying_and_corrupt_records_are_recomputed(
    smoke_directory, tmp_path, monkeypatch
):
    store = get_store_directory()
    other_store = shutil.copytree(store, tmp_path / "other")
    one_epoch = ("--scale", "smoke", "--chapter", "cifar_finetune", "-p", "epochs", "1")
    one_epoch += ("--model", "smoke_vit", "-p", "corruptions", "none")
    assert invoke_command("run", *SHIFT, "--model", "smoke_vit").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setenv("PAPERLIB_STORE", str(other_store))
        assert invoke_command("run", *SHIFT, "--model", "smoke_cnn").exit_code == 0
        assert invoke_command("run", *one_epoch).exit_code == 0
    shutil.copytree(other_store, store, dirs_exist_ok=True)
    assert "Stored: 2. To do: 0." in invoke_command("run", *SHIFT).output
    assert "Stored: 1. To do: 0." in invoke_command("run", *one_epoch).output

    next(store.glob("smoke/records/*/*.npz")).write_bytes(b"truncated")
    assert "Stored: 1. To do: 1." in invoke_command("run", *SHIFT).output
    assert "Stored: 2. To do: 0." in invoke_command("run", *SHIFT).output
