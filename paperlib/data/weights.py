"""Finding and downloading the weights of pretrained models."""

import re
from pathlib import Path

from paperlib.catalog.datasets import Archive
from paperlib.catalog.models import ModelSpec
from paperlib.data.download import ChecksumError, describe_error, download_archive
from paperlib.errors import MissingInputError
from paperlib.fileio import hash_file

# The files that may hold a repository's weights, in order of preference.
HUB_FILENAMES = {
    "timm": ("model.safetensors",),
    "transformers": ("model.safetensors", "pytorch_model.bin"),
}


def get_local_weights_path(model: ModelSpec, data_directory: Path) -> Path:
    """Return where a user can put the weights. That file takes precedence over the hub's."""
    stem = model.checkpoint.replace("/", "--")
    return data_directory / "weights" / f"{stem}.{'pth' if model.url else 'safetensors'}"


def get_hub_revision(path: Path) -> str | None:
    """Return the commit of a file in the Hugging Face cache, or None for any other file."""
    return path.parent.name if path.parent.parent.name == "snapshots" else None


def find_weights(model: ModelSpec, data_directory: Path) -> Path | None:
    """Return the weights file of `model` if it is on this machine, without using the network."""
    filenames = HUB_FILENAMES[model.library]
    if model.weights_path:
        path = Path(model.weights_path)
        candidates = [path, *(path / filename for filename in filenames)]
        return next((candidate for candidate in candidates if candidate.is_file()), None)
    local_path = get_local_weights_path(model, data_directory)
    if local_path.exists():
        return local_path
    from huggingface_hub import try_to_load_from_cache

    for filename in filenames:
        cached_path = try_to_load_from_cache(_get_repository(model), filename)
        if isinstance(cached_path, str):
            return Path(cached_path)
    return None


def download_weights(model: ModelSpec, data_directory: Path) -> Path:
    """Download and verify the weights of `model`, and return their path."""
    if model.weights_path:
        raise MissingInputError(
            f"The weights of {model.label} are not at {model.weights_path}. Restore that file."
        )
    local_path = get_local_weights_path(model, data_directory)
    if model.url:
        # By torch.hub's convention, the file name ends with the first digits of its SHA-256.
        checksum = f"sha256:{Path(model.url).stem.rpartition('-')[2]}"
        download_archive(Archive(model.url, checksum=checksum), local_path)
        return local_path
    try:
        return _verify_hub_file(_download_from_hub(model))
    except Exception as error:  # the HTTP client's exceptions have no narrower base class
        raise MissingInputError(
            f"The weights of {model.label} could not be downloaded ({describe_error(error)}). Get "
            f"https://huggingface.co/{_get_repository(model)}/resolve/main/model.safetensors and "
            f"save it as {local_path}."
        ) from error


def _get_repository(model: ModelSpec) -> str:
    return f"timm/{model.checkpoint}" if model.library == "timm" else model.checkpoint


def _download_from_hub(model: ModelSpec) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    *preferred, last = HUB_FILENAMES[model.library]
    for filename in preferred:
        try:
            return Path(hf_hub_download(_get_repository(model), filename))
        except RemoteEntryNotFoundError:
            continue
    return Path(hf_hub_download(_get_repository(model), last))


def _verify_hub_file(path: Path) -> Path:
    """The hub client compares only sizes, but links to a blob that is named by its SHA-256."""
    blob = path.parent / path.readlink() if path.is_symlink() else path
    if re.fullmatch("[0-9a-f]{64}", blob.name) and hash_file(path) != blob.name:
        for link in {path.resolve(), blob, path}:  # the blob may itself be a link
            link.unlink(missing_ok=True)
        raise ChecksumError(path)
    return path
