"""Reading the weights in a user's checkpoint file, without running any code that it names."""

import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paperlib.errors import PaperlibError

MAX_CHECKPOINT_BYTES = 32 * 10**9
STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")
EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
# Lightning's WeightAveraging puts the average in `state_dict`, and the last weights here.
LIGHTNING_PLAIN_KEY = "current_model_state"
# Attributes that a LightningModule has next to its classifier, and that inference never calls.
TRAINING_ATTRIBUTE = re.compile(r"(.*_)?(loss|criterion|metrics?|acc|accuracy|n_averaged)(_.*)?")
EMA_ATTRIBUTE = re.compile(r"(.*_)?ema(_.*)?")
REMEDY = "Save the weights alone, with torch.save(model.state_dict(), path) or safetensors."

type StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    path: Path
    state: StateDict  # without the prefixes of wrapper modules
    is_ema: bool | None  # None if the file has one set of weights
    entries: Mapping[str, Any]  # the file's other top-level entries, or the safetensors header


class InertObject:
    """What is unpickled in place of any class or function outside the allowlist."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_checkpoint(path: Path, ema: bool | None = None) -> Checkpoint:
    """Read a safetensors or torch.save file.

    Args:
        path: The file.
        ema: Whether to select the exponential moving average. None selects it if there is one, as
            timm's `load_checkpoint` does.
    """
    if not path.is_file():
        raise PaperlibError(f"There is no checkpoint file at {path}. Check the path.")
    try:
        saved, entries = _load_file(path)
    except UnpicklingError as error:
        if zipfile.is_zipfile(path):
            raise _create_pickle_error(path) from error
        raise PaperlibError(
            f"{path} is not a checkpoint, or has the format from before PyTorch 1.6, which torch "
            f"cannot load safely. If you trust it, load it yourself. {REMEDY}"
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0] or "it is empty"
        raise PaperlibError(f"{path} cannot be read as weights ({cause}). {REMEDY}") from error
    plain, average = _find_states(saved, path)
    if ema and not average:
        raise PaperlibError(f"{path} has no EMA weights. Remove --ema.")
    if ema is False and not plain:
        raise PaperlibError(f"{path} has only EMA weights. Remove --no-ema.")
    if average and ema is not False:
        return Checkpoint(path, average, True, entries)
    return Checkpoint(path, plain, False if average else None, entries)


def read_safetensors_header(path: Path) -> dict[str, str]:
    """Return the text metadata of a safetensors file, without reading its tensors."""
    with safe_open(path, "pt") as file:
        return dict(file.metadata() or {})


def convert_to_builtin(value: Any, depth: int = 8) -> Any:
    """Return a configuration object as nested dicts, lists and scalars, down to `depth` levels."""
    if not depth:
        return None
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, InertObject):  # a dataclass, a path, or an OmegaConf container or node
        state = getattr(value, "state", None)
        if not isinstance(state, dict):
            parts = getattr(value, "arguments", ())
            is_text = parts and all(isinstance(part, str) for part in parts)
            return str(Path(*parts)) if is_text else None
        value = state.get("_content", state.get("_val", state))
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: convert_to_builtin(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_builtin(item, depth - 1) for item in value]
    return value


def _load_file(path: Path) -> tuple[Any, Mapping[str, Any]]:
    is_safetensors = path.suffix.lower() == ".safetensors"
    is_zip = not is_safetensors and zipfile.is_zipfile(path)
    size = path.stat().st_size
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if not size:
        raise EOFError("it is empty")
    if size > MAX_CHECKPOINT_BYTES:
        raise PaperlibError(f"{path} holds more than {MAX_CHECKPOINT_BYTES // 10**9} GB. {REMEDY}")
    if is_safetensors:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return tensors, read_safetensors_header(path)
    with torch.serialization.safe_globals(_list_safe_globals()):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(InertObject, name) for name in names]):
            saved = torch.load(path, "cpu", weights_only=True)
    return saved, saved if isinstance(saved, Mapping) else {}


def _list_safe_globals() -> list[Any]:
    """Return the data types that training scripts save next to the weights."""
    scalar, array = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    safe_globals: list[Any] = [Namespace, np.dtype, np.ndarray, scalar, array]
    safe_globals += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    return [
        *safe_globals,
        (scalar, "numpy.core.multiarray.scalar"),  # the names in NumPy 1
        (array, "numpy.core.multiarray._reconstruct"),
        (OrderedDict, "lightning.fabric.utilities.data.AttributeDict"),
        (OrderedDict, "lightning_fabric.utilities.data.AttributeDict"),
        (lambda *_: {}, "collections.defaultdict"),
    ]


def _create_pickle_error(path: Path) -> PaperlibError:
    return PaperlibError(
        f"{path} is not plain weights, and unpickling its objects could run code. {REMEDY}"
    )


def _is_state(value: Any) -> bool:
    if not (isinstance(value, Mapping) and value):
        return False
    return all(isinstance(tensor, Tensor) for tensor in value.values())


def _find_states(saved: Any, path: Path) -> tuple[StateDict, StateDict]:
    """Return the plain and the averaged weights. One of the two may be empty."""
    if _is_state(saved):
        return _remove_wrappers(saved)
    entries = saved if isinstance(saved, Mapping) else {"model": saved}
    plain_keys, ema_keys = STATE_KEYS, EMA_KEYS
    if LIGHTNING_PLAIN_KEY in entries:
        plain_keys, ema_keys = (LIGHTNING_PLAIN_KEY,), ("state_dict",)  # type: ignore[assignment]
    plain: StateDict
    average: StateDict
    plain, average = (
        next((entries[key] for key in keys if _is_state(entries.get(key))), {})
        for keys in (plain_keys, ema_keys)
    )
    if not (plain or average):
        if any(isinstance(entries.get(key), InertObject) for key in STATE_KEYS):
            raise _create_pickle_error(path)
        raise PaperlibError(
            f"{path} is not a state dict, and has none under {', '.join(STATE_KEYS)}. {REMEDY}"
        )
    plain, nested_average = _remove_wrappers(plain)
    return plain, _remove_wrappers(average)[0] or nested_average


def _remove_wrappers(state: Mapping[str, Tensor]) -> tuple[StateDict, StateDict]:
    """Strip the prefixes of DDP, torch.compile and Lightning. Split off any EMA attribute."""
    state = {str(key).replace("_orig_mod.", ""): tensor for key, tensor in state.items()}
    attributes: dict[str, StateDict] = {}
    for key, tensor in state.items():
        name, _, remainder = key.partition(".")
        if not TRAINING_ATTRIBUTE.fullmatch(name):
            attributes.setdefault(name, {})[remainder] = tensor
    average: StateDict = {}
    for name in list(filter(EMA_ATTRIBUTE.fullmatch, attributes)):
        average = _remove_wrappers(attributes.pop(name))[0]
    if len(attributes) == 1:
        (inner,) = attributes.values()
        if any("." in key for key in inner):
            plain, inner_average = _remove_wrappers(inner)
            return plain, average or inner_average
    plain = {key: tensor for key, tensor in state.items() if key.partition(".")[0] in attributes}
    return plain, average
