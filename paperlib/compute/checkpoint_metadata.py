"""What a checkpoint records about its architecture, preprocessing and classes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from safetensors import SafetensorError

from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.compute.checkpoint_files import (
    Checkpoint,
    convert_to_builtin,
    read_safetensors_header,
)
from paperlib.errors import PaperlibError

HEADER_KEY = "paperlib"  # of paperlib's own entry in a safetensors header
SNAPSHOT_FILENAME = re.compile(r"(epoch|step)-\d+\.safetensors")
CONFIG_FILENAME = "config.json"
# The entries under which scripts save their configuration. An earlier one takes precedence.
CONFIG_KEYS = ("args", "hyper_parameters", "datamodule_hyper_parameters", "config", "cfg")
NAME_KEYS = ("model", "model_name", "arch", "architecture", "backbone")
CLASS_KEYS = ("class_to_idx", "classes", "class_names", "label_names")
# timm's name for each preprocessing setting, and the names that scripts give it.
DATA_KEYS = {
    "input_size": ("input_size", "img_size", "image_size"),
    "mean": ("mean", "image_mean"),
    "std": ("std", "image_std"),
    "interpolation": ("interpolation",),
    "crop_pct": ("crop_pct",),
    "crop_mode": ("crop_mode",),
}
# The constructor arguments that change a timm model's outputs, by their name in its train.py.
ARGUMENT_KEYS = {
    "gp": "global_pool",
    "global_pool": "global_pool",
    "bn_eps": "bn_eps",
    "in_chans": "in_chans",
}

type Json = dict[str, Any]


@dataclass(frozen=True)
class Metadata:
    """A checkpoint's settings. An empty field is one that it does not record."""

    source: str = ""  # where they were read, for messages
    architecture: str | None = None
    library: str | None = None  # "timm", "torchvision" or "transformers", if it is known
    arguments: Json = field(default_factory=dict)  # of the architecture's constructor
    data_config: Json = field(default_factory=dict)  # with the keys of DATA_KEYS
    preprocessing: Preprocessing | None = None  # complete, and so in place of `data_config`
    class_names: tuple[str, ...] = ()
    default_class_order: str | None = None  # how the training script sorts class directories


def read_metadata(checkpoint: Checkpoint) -> Metadata:
    """Return the settings in the checkpoint, or else in the files that were saved next to it."""
    path = checkpoint.path
    try:
        metadata = _parse_entries(checkpoint.entries, path)
        if metadata.architecture or metadata.preprocessing or metadata.data_config:
            return metadata
        sibling = _read_sibling_files(path) or metadata
        return replace(sibling, class_names=metadata.class_names or sibling.class_names)
    except (ValueError, TypeError, KeyError, OSError, yaml.YAMLError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise PaperlibError(
            f"The settings saved in or next to {path} cannot be read ({cause}). Correct them, or "
            "save the state dict alone in another directory and give --mean, --std and "
            "--image-size."
        ) from error


def read_config_file(path: Path) -> Json:
    """Return the object in a config.json, or an empty one if the file does not exist."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise PaperlibError(f"{path} is not valid JSON ({error}). Save the model again.") from error
    return config if isinstance(config, dict) else {}


def is_timm_config(config: Json) -> bool:
    """Return whether timm's `save_for_hf` wrote `config`, in its current or its first format."""
    return "architecture" in config and ("pretrained_cfg" in config or "input_size" in config)


def parse_class_names(value: Any) -> tuple[str, ...]:
    """Return the names in output order from a list, a name-to-index or an index-to-name mapping."""
    if isinstance(value, Mapping):
        if all(isinstance(index, int) for index in value.values()):
            pairs = [(index, name) for name, index in value.items()]
        else:
            pairs = [(int(index), name) for index, name in value.items()]
        names = {index: str(name) for index, name in pairs}
        return tuple(names.get(index, str(index)) for index in range(max(names, default=-1) + 1))
    return tuple(map(str, value)) if isinstance(value, list | tuple) else ()


def _parse_entries(entries: Mapping[str, Any], path: Path) -> Metadata:
    if HEADER_KEY in entries:
        return _parse_own_header(entries[HEADER_KEY], path.name)
    settings: Json = {}
    sources = [key for key in CONFIG_KEYS if key in entries]
    for key in sources:
        settings = _flatten_config(convert_to_builtin(entries[key])) | settings
    top_level_keys = [*NAME_KEYS[1:], *CLASS_KEYS]
    for aliases in DATA_KEYS.values():
        top_level_keys += aliases
    for key in top_level_keys:
        if key in entries and path.suffix.lower() != ".safetensors":
            settings.setdefault(key, convert_to_builtin(entries[key]))
    source = f"{' and '.join(sources)} in {path.name}" if sources else path.name
    if {"arch", "best_acc1"} <= entries.keys() and not sources:  # PyTorch's ImageNet example
        settings |= {"val_resize_size": PAPER.resize, "val_crop_size": PAPER.crop}
    return _parse_settings(settings, source)


def _flatten_config(config: Any) -> Json:
    """Return the settings of `config` and of its sections. An outer one takes precedence."""
    if not isinstance(config, dict):
        return {}
    settings = {key: value for key, value in config.items() if value not in (None, "")}
    for name in (*CONFIG_KEYS, "hparams", "model", "data", "dataset", "init_args"):
        if isinstance(section := settings.get(name), dict):
            del settings[name]
            if name == "model" and "name" in section:
                settings.setdefault("model_name", section["name"])
            settings = _flatten_config(section) | settings
    return settings


def _read_sibling_files(path: Path) -> Metadata | None:
    final_weights = path.with_name("model.safetensors")
    if SNAPSHOT_FILENAME.fullmatch(path.name) and final_weights.is_file():
        # In format 1, only a run's final weights have a header.
        header = read_safetensors_header(final_weights).get(HEADER_KEY)
        if header:
            return _parse_own_header(header, final_weights.name)
    config = read_config_file(path.with_name(CONFIG_FILENAME))
    if is_timm_config(config):
        return _parse_timm_config(config)
    if (arguments_path := path.with_name("args.yaml")).is_file():
        settings = _flatten_config(yaml.safe_load(arguments_path.read_bytes()))
        return _parse_settings(settings, arguments_path.name)
    return None


def _parse_own_header(text: str, source: str) -> Metadata:
    header = json.loads(text)
    library = header.get("library", "timm")
    return Metadata(
        f"the header of {source}",
        architecture=header.get("checkpoint" if library == "transformers" else "architecture"),
        library=library,
        arguments=header.get("arguments", {}),
        preprocessing=Preprocessing(**header["preprocessing"]),
        class_names=parse_class_names(header.get("classes")),
    )


def _parse_timm_config(config: Json) -> Metadata:
    pretrained = config.get("pretrained_cfg", config)
    arguments = dict(config.get("model_args") or {})
    if config.get("global_pool") in ("avg", "max", "avgmax", "catavgmax"):
        arguments.setdefault("global_pool", config["global_pool"])  # older exports have it here
    return Metadata(
        CONFIG_FILENAME,
        architecture=config["architecture"],
        library="timm",
        arguments=arguments,
        data_config=_parse_data_config(pretrained),
        class_names=parse_class_names(config.get("label_names") or pretrained.get("label_names")),
    )


def _parse_settings(settings: Json, source: str) -> Metadata:
    names = [settings[key] for key in NAME_KEYS if isinstance(settings.get(key), str)]
    class_lists = [parse_class_names(settings.get(key)) for key in CLASS_KEYS]
    metadata = Metadata(
        source,
        architecture=names[0] if names else None,
        class_names=next(filter(None, class_lists), ()),
    )
    if "val_crop_size" in settings:  # torchvision's references/classification/train.py
        size, crop = settings["val_resize_size"], settings["val_crop_size"]
        interpolation = settings.get("interpolation", PAPER.interpolation)
        preprocessing = replace(PAPER, resize=size, crop=crop, interpolation=interpolation)
        metadata = replace(metadata, library="torchvision", default_class_order="torchvision")
        return replace(metadata, preprocessing=preprocessing)
    arguments = {name: settings[key] for key, name in ARGUMENT_KEYS.items() if key in settings}
    arguments |= settings.get("model_kwargs") or {}
    metadata = replace(metadata, arguments=arguments, data_config=_parse_data_config(settings))
    if "train_interpolation" not in settings:  # an option of timm's train.py alone
        return metadata
    if class_map := settings.get("class_map"):
        metadata = replace(metadata, class_names=_read_class_map(class_map, settings))
    return replace(metadata, library="timm", default_class_order=None if class_map else "timm")


def _read_class_map(filename: str, settings: Json) -> tuple[str, ...]:
    """Return the names in train.py's --class-map, if that text file is on this machine."""
    for path in (Path(filename), Path(settings.get("data_dir", ""), filename)):
        if path.suffix == ".txt" and path.is_file():
            return tuple(line.strip() for line in path.read_text(encoding="utf-8").splitlines())
    return ()


def _parse_data_config(settings: Json) -> Json:
    config = {}
    for name, aliases in DATA_KEYS.items():
        values = [settings[key] for key in aliases if settings.get(key) not in (None, "")]
        if values:
            config[name] = values[0]
    if "input_size" in config:
        size = config["input_size"]
        sides = size[-2:] if isinstance(size, list) else [size]
        config["input_size"] = (3, int(sides[0]), int(sides[-1]))
    if "interpolation" in config and not isinstance(config["interpolation"], str):
        config["interpolation"] = Image.Resampling(config["interpolation"]).name
    if "interpolation" in config:
        config["interpolation"] = config["interpolation"].lower()
    channels = {
        name: np.broadcast_to(np.ravel(config[name]).astype(float), 3)
        for name in ("mean", "std")
        if name in config
    }
    if any(values.max() > 1 for values in channels.values()):
        if min(channels.get("std", [0])) <= 1 or "mean" not in channels:
            raise ValueError("its mean and std are neither both for 0 to 1 nor both for 0 to 255")
        channels = {name: values / 255 for name, values in channels.items()}
    return config | {name: tuple(values.round(7).tolist()) for name, values in channels.items()}
