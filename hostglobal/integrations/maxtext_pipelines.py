"""Refuses the settings of MaxText's own input pipelines, which would silently have no effect.

MaxText takes settings from a YAML file and those that it names as `base_config`, from variables
such as `M_HF_PATH`, and from arguments. The adapter overrides some of them in order to pose as the
Grain pipeline, so they are read here as the user wrote them, before MaxText starts.
"""

import importlib.util
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hostglobal.base.errors import ConfigError

# These choose, tokenize or format data.
_PIPELINE_SETTING = re.compile(
    r"(eval_)?dataset_\w+|grain_\w+|hf_(?!access_token|lora)\w+|(mmap|olmo)_\w+|add_[be]os"
    r"|(train|eval)_(split|data_columns)|tokenize_\w+_data|use_truncation|formatting_func_\w+"
    r"|(use_)?chat_template(_path)?|sft_train_on_completion_only|tokenizer_path"
)
# MaxText's defaults: on the cloud, and off it.
_BASE_FILES = ("base.yml", "decoupled_base_test.yml")
# A model that has any of these layers reads `tokenizer_path` itself.
_LAYERS_WITH_A_TOKENIZER = ("engram_layers", "ds41_engram_layers")


class _Setting(NamedTuple):
    value: Any
    origin: str  # the file or the variable that has it


def check_unused(arguments: Sequence[str]) -> None:
    """Raises if MaxText's arguments, files or variables say what data to read, or how."""
    folder = _configs_folder()
    in_files = _settings_in_files(arguments, folder)
    in_arguments = _values_in_arguments(arguments)

    # Variables win over files, and arguments over both.
    settings = in_files | _settings_in_variables()
    values = {name: setting.value for name, setting in settings.items()} | in_arguments

    default_files = _default_files(folder, values.get("model_name"))
    model_file = default_files[-1]
    in_effect = model_file | values
    needs_tokenizer = any(in_effect.get(name) for name in _LAYERS_WITH_A_TOKENIZER)

    unused = []
    for name, value in values.items():
        if not _PIPELINE_SETTING.fullmatch(name):
            continue
        if name == "tokenizer_path" and needs_tokenizer:
            continue

        # A user's file usually builds on MaxText's, and so has every setting, at its default.
        defaults = _defaults_of(name, default_files)
        is_default = _normalised(value) in defaults
        if name not in in_arguments:
            if not is_default:
                unused.append(name)
            continue

        # An argument is there to have an effect, so it may only undo what a file says.
        undoes_a_file = name in in_files and _normalised(in_files[name].value) not in defaults
        if not (is_default and undoes_a_file):
            raise ConfigError(
                f"MaxText's {name} would have no effect, since the data's file says what is read "
                "and how. Leave it out."
            )

    if unused:
        listed = ", ".join(f"{name} (in {settings[name].origin})" for name in unused)
        resets = " ".join(_resetting_argument(name, default_files) for name in unused)
        raise ConfigError(
            f"MaxText's {listed} would have no effect, since the data's file says what is read and "
            f"how. Remove each one, or undo a file's with the arguments: {resets}"
        )


def _configs_folder() -> Path | None:
    """Where MaxText keeps its own files, or None if it is not installed. It is not imported."""
    if "MAXTEXT_CONFIGS_DIR" in os.environ:
        return Path(os.environ["MAXTEXT_CONFIGS_DIR"])
    spec = importlib.util.find_spec("maxtext")
    if spec is None or not spec.submodule_search_locations:
        return None
    return Path(next(iter(spec.submodule_search_locations))) / "configs"


def _default_files(folder: Path | None, model_name: Any) -> list[dict[str, Any]]:
    """The settings in each of MaxText's base files, and last, in its file for this model."""
    if folder is None:
        return [{}]
    model_file = f"{model_name}.yml".replace("-Instruct", "")
    of_model = _read(folder / "models" / model_file)
    if not of_model:
        of_model = _read(folder / "models" / "deprecated" / model_file)
    base_files = [_read(folder / name) for name in _BASE_FILES]
    return [*base_files, of_model]


def _defaults_of(name: str, default_files: Sequence[dict[str, Any]]) -> list[Any]:
    """The values that MaxText's own files give a setting, or only None if they give it none."""
    defaults = [_normalised(file[name]) for file in default_files if name in file]
    return defaults or [None]


def _settings_in_files(arguments: Sequence[str], folder: Path | None) -> dict[str, _Setting]:
    """The settings of the file that the first argument names, over those that it builds on."""
    if not arguments or not arguments[0].lower().endswith((".yml", ".yaml")):
        return {}

    # These are the places where MaxText looks, in its order.
    name = arguments[0]
    places = [Path(name), Path("src", name)]
    if folder is not None and name.startswith("src/maxtext/configs/"):
        places.insert(1, folder / name.removeprefix("src/maxtext/configs/"))

    # Follow each file's `base_config` until one is missing, or the chain comes back on itself.
    settings: dict[str, _Setting] = {}
    seen: set[Path] = set()
    while True:
        path = next((place for place in places if place.is_file()), None)
        if path is None or path.resolve() in seen:
            return settings
        seen.add(path.resolve())
        values = _read(path)
        for key, value in values.items():
            settings.setdefault(key, _Setting(value, str(path)))
        base = str(values.get("base_config", ""))
        places = [path.parent / base]
        if folder is not None:
            places.append(folder / base)


def _settings_in_variables() -> dict[str, _Setting]:
    """The settings in the environment, where `M_HF_PATH` gives `hf_path`."""
    settings = {}
    for variable, text in os.environ.items():
        if variable.startswith("M_"):
            name = variable.removeprefix("M_").lower()
            settings[name] = _Setting(_parsed(text), origin=f"${variable}")
    return settings


def _values_in_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The values of the arguments that are written as `name=value`."""
    values = {}
    for argument in arguments:
        if "=" in argument:
            name, text = argument.split("=", 1)
            values[name] = _parsed(text)
    return values


def _read(path: Path) -> dict[str, Any]:
    """A file's settings. One that cannot be read has none here, and MaxText says what is wrong."""
    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    if not isinstance(values, dict):
        return {}
    return {str(key): value for key, value in values.items()}


def _parsed(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _normalised(value: Any) -> Any:
    """A value with MaxText's ways to write "nothing" as None, and a list of one as its item."""
    if isinstance(value, list) and len(value) == 1:
        return value[0]
    return None if value in ("", "none", "None") else value


def _resetting_argument(name: str, default_files: Sequence[dict[str, Any]]) -> str:
    """The argument that gives a setting its default, as it is typed in a shell."""
    # MaxText refuses an argument that differs from its file for the model.
    base_file = default_files[0]
    model_file = default_files[-1]
    default = model_file.get(name, base_file.get(name))
    if isinstance(default, bool):
        return f"{name}={str(default).lower()}"
    default = _normalised(default)
    if default is None:
        return f"{name}=\"''\""  # MaxText reads a bare `name=` as None, which many settings refuse
    return shlex.quote(f"{name}={default}")
