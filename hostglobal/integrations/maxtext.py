"""Runs MaxText's trainer on the data that a hostglobal YAML file describes."""

import argparse
import dataclasses
import importlib
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from hostglobal.base.errors import ConfigError, HostGlobalError
from hostglobal.config.objects import Config, load_config
from hostglobal.integrations import maxtext_settings as settings
from hostglobal.integrations.trainers import InStep, has_token_row, open_loader, token_row
from hostglobal.loader.loader import Loader

_TESTED = "MaxText 0.2.7, and its commit e591f30"
# All that we use or replace of MaxText, which has no way to register an input pipeline.
_SEAMS = {
    "trainers.pre_train.train": ("main", "get_first_step"),
    "input_pipeline.input_pipeline_interface": ("create_data_iterator",),
    "common.grain_utility": ("ElasticIterator",),
    "utils.sharding": ("get_input_data_sharding",),
    "utils.rampup_batch": ("RampupBatchManager",),
}


def _moved(what: str) -> ConfigError:
    return ConfigError(f"this version of MaxText {what}. hostglobal has been run with {_TESTED}.")


def _import_seams() -> list[Any]:
    modules = []
    for name, members in _SEAMS.items():
        try:
            modules.append(importlib.import_module(f"maxtext.{name}"))
        except ModuleNotFoundError as error:
            if error.name == "maxtext":
                raise ConfigError(f"MaxText is not installed. Install {_TESTED}.") from None
            if not str(error.name).startswith("maxtext."):
                raise
            raise _moved(f"has no module {error.name}") from None
        for member in (each for each in members if not hasattr(modules[-1], each)):
            raise _moved(f"has no {member} in maxtext.{name}")
    return modules


@dataclasses.dataclass(frozen=True)
class ToMaxText:
    """From one of our rows to one of MaxText's. It refuses what MaxText would silently misread."""

    vocab_size: int
    packing: bool
    most_segments: int  # or -1

    def __call__(self, example: Any) -> dict[str, np.ndarray]:
        if not has_token_row(example):
            raise ConfigError("MaxText needs rows with inputs and targets. Add a pack step.")
        row = token_row(example)
        if (token := max(row["inputs"].max(), row["targets"].max())) >= self.vocab_size:
            raise ConfigError(
                f"the data has the token {token}, but MaxText's vocab_size is {self.vocab_size}. "
                "Raise that, or use the model's tokenizer."
            )
        count = row["segment_ids"].max()
        if (count > 1 and not self.packing) or 0 < self.most_segments < count:
            limit = (
                f"max_segments_per_seq={self.most_segments}" if self.packing else "packing=false"
            )
            raise ConfigError(
                f"a row has {count} documents, but MaxText has {limit}. Change that, or pack with "
                "method: fit and max_segments."
            )
        return {
            "inputs": row["inputs"],
            "inputs_position": row["positions"],
            "inputs_segmentation": row["segment_ids"],
            "targets": row["targets"],
            "targets_position": row["positions"],
            "targets_segmentation": row["segment_ids"] * row["loss_mask"],  # it weighs the loss
        }


def _check_length(batch: Any, config: Any) -> Any:
    if (length := batch["inputs"].shape[1]) != config.max_target_length:
        raise ConfigError(
            f"the data's seq_len is {length}, but MaxText's max_target_length is "
            f"{config.max_target_length}. Make them equal."
        )
    return batch


def _exit_for(error: Exception) -> SystemExit:
    """MaxText would log any `Exception` from its input, and exit with 0."""
    if not isinstance(error, HostGlobalError):
        traceback.print_exception(error)
    return SystemExit(" ".join([f"hostglobal: {error}", *getattr(error, "__notes__", ())]))


class Evaluation:
    def __init__(self, loader: Loader, config: Any) -> None:
        self.reset, self._loader = loader.reset, loader
        _check_length(loader.element_spec[0], config)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._loader)[0]  # its padding has no targets


class Training:
    """MaxText saves one state for all hosts only of a `local_iterator` of Grain's elastic class."""

    def __init__(self, loader: Loader, config: Any, elastic_class: type) -> None:
        self._stream, self._config = InStep(loader), config
        self._saved: Any = None
        self._saved_at: int | None = None  # the step at which we last started or were saved
        training = self

        class LocalIterator(elastic_class):  # type: ignore[misc]
            def __init__(self) -> None:
                pass

            def get_state(self) -> Any:
                training._saved_at = training._stream.step
                return training._stream.state()

            def set_state(self, state: Any) -> None:
                training._saved = state

        self.local_iterator = LocalIterator()

    def start(self, step: int, start_step: int | None) -> None:
        loader = self._stream.loader
        if start_step is not None and not settings.is_ours(self._saved):
            self._saved = None
        self._stream.start(step, self._saved, start_step, "--start-step")
        if self._saved is None:
            settings.check_enough_data(self._config, loader, step)
        _check_length(loader.element_spec[0], self._config)
        self._saved_at = step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        config, step = self._config, self._stream.step
        try:
            if self._saved_at is None:
                raise _moved("does not say at which step it starts")
            is_periodic = config.enable_checkpointing and not config.enable_continuous_checkpointing
            is_overdue = is_periodic and step > self._saved_at + 2 * config.checkpoint_period
            if is_overdue and jax.process_index() == 0:  # some versions ask only it for the state
                raise _moved("does not put the data's state in its checkpoints")
            try:
                return _check_length(next(self._stream)[0], config)
            except StopIteration:
                raise settings.too_little_data(config, step) from None
        except Exception as error:
            raise _exit_for(error) from error


def run(data: Config, arguments: Sequence[str], start_step: int | None = None) -> None:
    """`arguments` are MaxText's own."""
    arguments = settings.completed(arguments)
    train, interface, grain, sharding, rampup = _import_seams()
    get_first_step, inputs = train.get_first_step, list[Training]()

    def create_data_iterator(config: Any, mesh: Any) -> tuple[Training, Evaluation | None]:
        settings.check(config, rampup.RampupBatchManager)
        convert = ToMaxText(config.vocab_size, config.packing, config.max_segments_per_seq or -1)

        def loader(name: str, rules: Any, rows: int) -> Loader:
            settings.check_batch_sizes(data, name, rows, config)
            rows_on = sharding.get_input_data_sharding(config, mesh, rules=rules)
            options: dict[str, Any] = {"convert": convert, "is_training": name == "train"}
            return open_loader(data, name, sharding=rows_on, batch_size=rows, **options)

        # With under one row a device, MaxText loads more rows than it trains on. We give it none.
        rows = loader("train", config.logical_axis_rules, config.global_batch_size_to_train_on)
        inputs.append(Training(rows, config, grain.ElasticIterator))
        if config.eval_interval <= 0:
            return inputs[-1], None
        rows = loader(
            "eval", config.logical_axis_rules_for_eval, config.micro_batch_size_to_eval_on
        )
        settings.check_evaluation_ends(config, rows)
        return inputs[-1], Evaluation(rows, config)

    def get_first_step_and_start(*args: Any, **keywords: Any) -> int:
        if not inputs:
            raise _moved("does not get its data from create_data_iterator")
        inputs[-1].start(step := int(get_first_step(*args, **keywords)), start_step)
        return step

    interface.create_data_iterator = create_data_iterator
    train.get_first_step = get_first_step_and_start
    importlib.import_module("absl.app").run(train.main, ["train", *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m hostglobal.integrations.maxtext", description=__doc__, allow_abbrev=False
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
    parser.add_argument("data", metavar="DATA", help="a YAML file with loaders train and eval")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="MaxText's own")
    args = parser.parse_args()
    try:
        run(load_config(args.data, overrides=args.set), args.arguments, args.start_step)
    except HostGlobalError as error:
        sys.exit(_exit_for(error).code)
    finally:
        _finish_saving()


def _finish_saving() -> None:
    """After an error, MaxText does not wait for a checkpoint that Orbax is still writing. Python's
    exit would then stop Orbax's thread pools, and the hosts would wait for each other in vain.
    """
    for thread in threading.enumerate():
        if thread.name == "save_finalize":
            thread.join()


if __name__ == "__main__":
    importlib.import_module("hostglobal.integrations.maxtext").main()  # so workers can import it
