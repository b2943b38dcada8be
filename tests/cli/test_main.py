"""The `paperlib` command: its documented options, `results`, and its errors."""

import errno
import io

import pandas as pd
import pytest
from click.testing import CliRunner

from paperlib import analysis
from paperlib.cli.main import main
from paperlib.config import InferenceConfig, load_config

JOB_OPTIONS = "--scale --chapter --model --seed -p"
SLURM_OPTIONS = "--partition --account --qos --constraint --gres --time --memory --cores"
DOCUMENTED_OPTIONS = {
    "book": "",
    "evaluate": "--checkpoint --classes --ood --preprocessing --limit --precision --save --json",
    "export": "",
    "fetch": JOB_OPTIONS,
    "plan": JOB_OPTIONS,
    "results": "--format --table --model --dataset --metric",
    "run": f"{JOB_OPTIONS} --cpu --slurm {SLURM_OPTIONS}",
    "score": "--ood --against --against-ood --bins --temperature-from --json",
}
SELECTION = "results --table 1 --model vit_b16 --dataset imagenet_val --metric accuracy"


def invoke_command(arguments):
    return CliRunner().invoke(main, arguments.split(), catch_exceptions=False)


@pytest.fixture
def imagenet_results(monkeypatch):
    """Restrict `results` to two models' shipped ImageNet records, which is much faster."""
    load_records = analysis.results.load_records
    compute_results = analysis.compute_results
    config = load_config(InferenceConfig, scale="quick", compute=False, draws=100)
    monkeypatch.setattr(
        analysis.results,
        "load_records",
        lambda *arguments, **options: load_records(*arguments, **options).query(
            "model in ('vit_b16', 'resnet18') and dataset == 'imagenet_val'"
        ),
    )
    monkeypatch.setattr(
        analysis, "compute_results", lambda _: compute_results(config, ["imagenet"])
    )


def test_every_documented_command_has_its_options():
    assert main.commands.keys() == DOCUMENTED_OPTIONS.keys()
    for name, command in main.commands.items():
        options = {option for parameter in command.params for option in parameter.opts}
        assert set(DOCUMENTED_OPTIONS[name].split()) <= options, name


@pytest.mark.usefixtures("imagenet_results")
def test_results_selects_the_same_rows_in_every_format():
    rows = pd.read_csv(io.StringIO(invoke_command(SELECTION).stdout))
    assert set(zip(rows["model"], rows["metric"], rows["n"], strict=True)) == {
        ("ViT-B/16", "accuracy", 1433)
    }
    latex = invoke_command(f"{SELECTION} --format latex").stdout
    markdown = invoke_command(f"{SELECTION} --format markdown").stdout
    assert latex.startswith(r"\begin{tabular}")
    assert r"\toprule" in latex
    assert r"imagenet\_val" in latex
    assert len(markdown.splitlines()) == len(rows) + 2
    for row in rows.itertuples():
        for table in (latex, markdown):
            assert f"{row.value:.2f} [{row.low:.2f}, {row.high:.2f}]" in table


@pytest.mark.usefixtures("imagenet_results")
def test_results_lists_the_valid_values_of_a_misspelled_filter():
    result = invoke_command("results --model vitb16")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Unknown model 'vitb16'. Valid names: vit_b16, resnet18" in result.stderr


def test_a_slurm_option_without_slurm_is_refused():
    result = invoke_command("run --partition gpu")
    assert result.exit_code == 1
    assert "--partition applies to Slurm" in result.stderr


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [(OSError(errno.ENOSPC, "No space left", "a.npz"), "a.npz"), (MemoryError(), "Out of memory")],
)
def test_a_disk_or_memory_fault_is_reported_in_one_line(
    error, expected_text, monkeypatch, tmp_path
):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("paperlib.store.export.export_store", raise_error)
    result = invoke_command(f"export {tmp_path}")
    assert result.exit_code == 1
    assert expected_text in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_book_directory_below_a_file_is_reported_in_one_line(tmp_path):
    (tmp_path / "file").touch()
    result = invoke_command(f"book {tmp_path}/file/site")
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: [Errno 20] Not a directory")
