"""Runs MaxText's trainer on the data that a hostglobal YAML file describes.

MaxText has no way to register an input pipeline. So `run` replaces two of its functions, and then
calls its own `main`:

    create_data_iterator    gives it a `Training` and an `Evaluation`, which read our loaders
    get_first_step          tells us the step that it has restored, so that the data starts there

Those are not a public interface, and may change in any version. Wherever that can be detected, it
is an error that names the versions which were tested.
"""

import argparse
import dataclasses
import importlib
import pkgutil
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from hostglobal.base.errors import ConfigError, HostGlobalError
from hostglobal.config.config import Config, load_config
from hostglobal.integrations import maxtext_settings as settings
from hostglobal.integrations.trainers import (
    BeforeStep,
    InStep,
    has_token_row,
    open_loader,
    token_row,
)
from hostglobal.loader.loader import Loader

_TESTED = "MaxText 0.2.7, and its commit e591f30"


class _MaxText(NamedTuple):
    """The modules of MaxText that we use."""

    train: Any
    input_pipeline: Any
    grain_utility: Any
    sharding: Any
    rampup_batch: Any


def _import_maxtext() -> _MaxText:
    """Imports MaxText, and checks that it has everything that we use or replace."""
    return _MaxText(
        train=_import("trainers.pre_train.train", "main", "get_first_step"),
        input_pipeline=_import("input_pipeline.input_pipeline_interface", "create_data_iterator"),
        grain_utility=_import("common.grain_utility", "ElasticIterator"),
        sharding=_import("utils.sharding", "get_input_data_sharding"),
        rampup_batch=_import("utils.rampup_batch", "RampupBatchManager"),
    )


def _import(name: str, *members: str) -> Any:
    """One module of MaxText, which must have those members."""
    try:
        module = importlib.import_module(f"maxtext.{name}")
    except ModuleNotFoundError as error:
        if error.name == "maxtext":
            raise ConfigError(f"MaxText is not installed. Install {_TESTED}.") from None
        if str(error.name).startswith("maxtext."):
            raise _unsupported_version(f"has no module {error.name}") from None
        raise  # one of MaxText's own dependencies is missing

    missing = [member for member in members if not hasattr(module, member)]
    if missing:
        raise _unsupported_version(f"has no {missing[0]} in maxtext.{name}")
    return module


def _unsupported_version(what: str) -> ConfigError:
    return ConfigError(f"this version of MaxText {what}. hostglobal has been run with {_TESTED}.")


@dataclasses.dataclass(frozen=True)
class ToMaxText:
    """Turns one of our rows into one of MaxText's. It refuses what that would silently misread."""

    vocab_size: int
    packing: bool
    most_segments: int  # in a row, or -1 for no limit

    def __call__(self, example: Any) -> dict[str, np.ndarray]:
        if not has_token_row(example):
            raise ConfigError("MaxText needs rows with inputs and targets. Add a pack step.")
        row = token_row(example)

        largest_token = max(row["inputs"].max(), row["targets"].max())
        if largest_token >= self.vocab_size:
            raise ConfigError(
                f"the data has the token {largest_token}, but MaxText's vocab_size is "
                f"{self.vocab_size}. Raise that, or use the model's tokenizer."
            )

        documents = row["segment_ids"].max()
        if documents > 1 and not self.packing:
            raise _too_many_documents(documents, "packing=false")
        if 0 < self.most_segments < documents:
            raise _too_many_documents(documents, f"max_segments_per_seq={self.most_segments}")

        return {
            "inputs": row["inputs"],
            "inputs_position": row["positions"],
            "inputs_segmentation": row["segment_ids"],
            "targets": row["targets"],
            "targets_position": row["positions"],
            "targets_segmentation": row["segment_ids"] * row["loss_mask"],  # it weighs the loss
        }


def _too_many_documents(count: int, setting: str) -> ConfigError:
    return ConfigError(
        f"a row has {count} documents, but MaxText has {setting}. Change that, or pack with "
        "method: fit and max_segments."
    )


def _check_length(batch: Any, config: Any) -> None:
    """Raises unless the rows of a batch, or of its spec, are as long as MaxText's."""
    length = batch["inputs"].shape[1]
    if length != config.max_target_length:
        raise ConfigError(
            f"the data's seq_len is {length}, but MaxText's max_target_length is "
            f"{config.max_target_length}. Make them equal."
        )


def _exit_for(error: Exception) -> SystemExit:
    """Turns an error into an exit. MaxText would only log it, and then exit with 0."""
    # Our own errors say all that the user needs. Any other needs its traceback.
    if not isinstance(error, HostGlobalError):
        traceback.print_exception(error)
    notes = getattr(error, "__notes__", ())
    return SystemExit(" ".join([f"hostglobal: {error}", *notes]))


class Evaluation:
    """The iterator that MaxText evaluates on. It calls `reset` for each evaluation."""

    def __init__(self, loader: Loader, config: Any) -> None:
        self._loader = loader
        batch_spec, _ = loader.element_spec
        _check_length(batch_spec, config)

    def reset(self) -> None:
        self._loader.reset()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # MaxText needs no mask of the valid rows, since rows of padding have no targets.
        batch, _ = next(self._loader)
        return batch


class Training:
    """The iterator that MaxText trains on.

    MaxText saves and restores its `local_iterator`. It keeps one state for all hosts, which any
    number of hosts can restore, only if that is an instance of Grain's `elastic_class`.
    """

    def __init__(
        self,
        loader: Loader,
        config: Any,
        elastic_class: type,
        before_step: BeforeStep | None = None,
    ) -> None:
        self._stream = InStep(loader, before_step)
        self._config = config
        self._restored_state: Any = None
        self._saved_at: int | None = None  # the step at which we last started or were saved
        training = self

        class LocalIterator(elastic_class):  # type: ignore[misc]
            def __init__(self) -> None:
                pass  # only the class is wanted, and none of Grain's machinery

            def get_state(self) -> Any:
                training._saved_at = training._stream.step
                return training._stream.state()

            def set_state(self, state: Any) -> None:
                # It is kept for `start`, which can check it against the model's step.
                training._restored_state = state

        self.local_iterator = LocalIterator()

    def start(self, step: int, start_step: int | None) -> None:
        """Moves the data to MaxText's first `step`. `start_step` is the user's `--start-step`."""
        # With --start-step, a run may go on from a checkpoint of one of MaxText's own pipelines.
        state = self._restored_state
        is_ours = isinstance(state, dict) and "loader" in state
        if start_step is not None and not is_ours:
            self._restored_state = None
        self._stream.start(step, self._restored_state, start_step, option="--start-step")

        loader = self._stream.loader
        if self._restored_state is None:
            settings.check_enough_data(self._config, loader, step)
        batch_spec, _ = loader.element_spec
        _check_length(batch_spec, self._config)
        self._saved_at = step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._next_batch()
        except Exception as error:
            raise _exit_for(error) from error

    def _next_batch(self) -> Any:
        config = self._config
        step = self._stream.step
        if self._saved_at is None:
            raise _unsupported_version("does not say at which step it starts")

        # If checkpoints go by without our state, a resumed run would not know where the data was.
        is_periodic = config.enable_checkpointing and not config.enable_continuous_checkpointing
        is_overdue = is_periodic and step > self._saved_at + 2 * config.checkpoint_period
        if is_overdue and jax.process_index() == 0:  # some versions ask only it for the state
            raise _unsupported_version("does not put the data's state in its checkpoints")

        try:
            batch, _ = next(self._stream)
        except StopIteration:
            raise settings.too_little_data(config, step) from None
        _check_length(batch, config)
        return batch


def _open_iterators(
    maxtext: _MaxText, data: Config, config: Any, mesh: Any, before_step: BeforeStep | None
) -> tuple[Training, Evaluation | None]:
    """Opens the data's loaders as MaxText's `config` needs them."""
    settings.check(config, maxtext.rampup_batch.RampupBatchManager)
    convert = ToMaxText(
        vocab_size=config.vocab_size,
        packing=config.packing,
        most_segments=config.max_segments_per_seq or -1,
    )

    def open_named(name: str, axis_rules: Any, batch_size: int) -> Loader:
        settings.check_batch_sizes(data, name, batch_size, config)
        return open_loader(
            data,
            name,
            sharding=maxtext.sharding.get_input_data_sharding(config, mesh, rules=axis_rules),
            batch_size=batch_size,
            convert=convert,
            is_training=name == "train",
        )

    # With under one row a device, MaxText's own pipelines load more rows than it trains on. We load
    # only those that it trains on, so that none is skipped.
    train_loader = open_named(
        "train", config.logical_axis_rules, config.global_batch_size_to_train_on
    )
    training = Training(train_loader, config, maxtext.grain_utility.ElasticIterator, before_step)
    if config.eval_interval <= 0:
        return training, None

    eval_loader = open_named(
        "eval", config.logical_axis_rules_for_eval, config.micro_batch_size_to_eval_on
    )
    settings.check_evaluation_ends(config, eval_loader)
    return training, Evaluation(eval_loader, config)


def run(
    data: Config,
    arguments: Sequence[str],
    start_step: int | None = None,
    *,
    before_step: BeforeStep | None = None,
) -> None:
    """Runs MaxText's trainer on `data`. `arguments` are MaxText's own, and the rest our options."""
    arguments = settings.completed(arguments)
    maxtext = _import_maxtext()
    original_get_first_step = maxtext.train.get_first_step
    training: Training | None = None

    def create_data_iterator(config: Any, mesh: Any) -> tuple[Training, Evaluation | None]:
        nonlocal training
        training, evaluation = _open_iterators(maxtext, data, config, mesh, before_step)
        return training, evaluation

    def get_first_step(*args: Any, **keywords: Any) -> int:
        if training is None:
            raise _unsupported_version("does not get its data from create_data_iterator")
        step = int(original_get_first_step(*args, **keywords))
        training.start(step, start_step)
        return step

    maxtext.input_pipeline.create_data_iterator = create_data_iterator
    maxtext.train.get_first_step = get_first_step
    absl_app = importlib.import_module("absl.app")
    absl_app.run(maxtext.train.main, ["train", *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m hostglobal.integrations.maxtext",
        description="Runs MaxText's trainer on the data that a hostglobal YAML file describes.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of DATA"
    )
    parser.add_argument(
        "--start-step",
        type=int,
        metavar="N",
        help="the step of the data to start at, unless a checkpoint says where the data was",
    )
    parser.add_argument(
        "--before-step",
        metavar="MODULE:FUNCTION",
        help="a function (loader, step) that every host calls before each step, to steer the run",
    )
    parser.add_argument("data", metavar="DATA", help="a YAML file with loaders train and eval")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="MaxText's own")
    args = parser.parse_args()

    try:
        data = load_config(args.data, overrides=args.set)
        before_step = None if args.before_step is None else _function_named(args.before_step)
        run(data, args.arguments, args.start_step, before_step=before_step)
    except HostGlobalError as error:
        sys.exit(_exit_for(error).code)
    finally:
        _finish_saving()


def _function_named(name: str) -> BeforeStep:
    """Imports the function that `--before-step` names."""
    advice = "Name a function of a module that Python can import, as in steering:before_step."
    try:
        function: BeforeStep = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--before-step {name} cannot be imported: {error}. {advice}") from None
    if not callable(function):
        raise ConfigError(f"--before-step {name} is not a function. {advice}")
    return function


def _finish_saving() -> None:
    """Waits for any checkpoint that Orbax is still writing.

    After an error, MaxText does not. Python's exit would then stop Orbax's thread pools, and the
    hosts would wait for each other in vain.
    """
    for thread in threading.enumerate():
        if thread.name == "save_finalize":
            thread.join()


if __name__ == "__main__":
    # The module is imported again under its own name, by which workers can unpickle `ToMaxText`.
    importlib.import_module("hostglobal.integrations.maxtext").main()
