import pytest


@pytest.fixture
def trainings(monkeypatch):
    """The RunSpec of each call to the training loop."""
    from paperlib.jobs import training

    runs, train_model = [], training.train_model

    def record_call(model, images, run, *arguments):
        runs.append(run)
        return train_model(model, images, run, *arguments)

    monkeypatch.setattr(training, "train_model", record_call)
    return runs


@pytest.fixture
def pop_image_count(monkeypatch):
    """A function that returns how many images were classified since its previous call."""
    from paperlib.compute.classifier import TimmClassifier

    counts, submit = [], TimmClassifier.submit

    def record_call(self, pixels, preprocessing):
        counts.append(len(pixels))
        return submit(self, pixels, preprocessing)

    def pop_count():
        total = sum(counts)
        counts.clear()
        return total

    monkeypatch.setattr(TimmClassifier, "submit", record_call)
    return pop_count
