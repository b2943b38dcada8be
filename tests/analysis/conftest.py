import pytest

from paperlib import analysis
from paperlib.config import InferenceConfig, load_config


@pytest.fixture(autouse=True)
def hide_real_weights(no_weights):
    """Real weights would make the synthetic records stale."""


@pytest.fixture
def shipped_config():
    return load_config(InferenceConfig, scale="quick", compute=False, draws=100)


@pytest.fixture
def config(shipped_config, monkeypatch):
    """A configuration whose store has only the records that the test writes."""
    monkeypatch.setattr("paperlib.store.store.SHIPPED", None)
    return shipped_config


@pytest.fixture
def load_csv_rows(config):
    return lambda experiment: analysis.format_results(
        analysis.compute_results(config, [experiment])
    )
