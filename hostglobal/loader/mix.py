"""`Mix`: several sources as one stream, interleaved evenly by weight.

`Mix` only checks its arguments, into a `MixOptions`, and opens no data. Once a loader has opened
the parts, the options and the parts' `Size`s give the `Stages`: whose turn each position is.

A loader reads nothing but mixes, since `as_mix` makes a bare source a mix of one.
"""

import bisect
import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data import targets
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.adapters import as_dataset
from hostglobal.loader.order.mix import Origin, Stages
from hostglobal.loader.resumption import AT_THE_START, Resumption
from hostglobal.loader.rolling.source import Rolling
from hostglobal.loader.steering.changes import NO_STEERING, Steering
from hostglobal.loader.weights import Weights, by_temperature, weight_schedule

UNITS = ("examples", "tokens", "targets")
_LOWEST_TEMPERATURE = Fraction(1, 100)
_PARTS_SHOWN = 8  # in a repr


class Mix:
    """Makes one stream of several sources, its parts. It takes a source's place in a `Loader`.

    Each part has its own shuffle and epochs. The order in which the parts are written does not
    matter, but their names do. A mix whose parts all have a `max_epochs` ends, and has a `len`. Any
    other needs `epochs=None`.

    Args:
      sources: The parts, by name.
      weights: A number for each part; they are equal by default. Or a schedule, which maps
        positions, starting with 0, to the weights from there on. A part with weight 0, or with
        none, gives no examples in that stage. Some stage must name each part.
      temperature: In place of `weights`, it weighs each part by its size to the power 1 /
        temperature.
      unit: What weights and sizes count: `"examples"`; `"tokens"`; or `"targets"`, which are the
        tokens that have a loss.
      max_epochs: After how many epochs a part stops for good: one number for all parts, or a
        mapping for some. It may be a fraction.
      label: A key to add to each example. Its value is the part's place in `labels`, as an int32.
      exact: Whether each stage makes up for the rounding in the stages before it. A restored state
        selects the value that it was saved with.

    Raises:
      ConfigError: An argument is invalid, or names a part that `sources` lacks.

    Example:
      >>> mix = hg.Mix({"web": np.arange(900), "code": np.arange(100)}, max_epochs={"code": 4})
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        *,
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        temperature: float | None = None,
        unit: str = "examples",
        max_epochs: float | Mapping[str, float] | None = None,
        label: str | None = None,
        exact: bool = True,
    ) -> None:
        _check_sources(sources)
        arguments.one_of("unit", unit, UNITS)
        if label is not None and not (isinstance(label, str) and label):
            raise ConfigError(f'label must be a key, such as "domain", but is {label!r}.')
        if exact not in (True, False):
            raise ConfigError(f"exact must be True or False, but is {exact!r}.")

        schedule = weight_schedule(sources, weights)
        self._options = MixOptions(
            sources={name: sources[name] for name in sorted(sources)},
            written=schedule,
            temperature=checked_temperature(temperature, weights),
            unit=unit,
            max_epochs=checked_max_epochs(sources, max_epochs),
            label=label,
            labels=label_order(sources, schedule),
            exact=bool(exact),
        )
        self._options.check_needs_no_length()

    @property
    def labels(self) -> list[str]:
        """The parts' names, by the first stage that reads them and then by name."""
        return list(self._options.labels)

    def __len__(self) -> int:
        """The number of examples in a mix that ends."""
        if self._options.rolling_names:
            raise TypeError(
                "this mix has a Rolling, so it has no length. Count the steps yourself."
            )
        if self._options.max_epochs:
            sizes = {
                name: Size.of(
                    as_dataset(source, name_part(name), repeats=False), self._options.unit
                )
                for name, source in self._options.sources.items()
            }
            end = self._options.stages(sizes).end
            if end is not None:
                return end
        raise TypeError("this mix never ends, so it has no length. Give every part max_epochs.")

    def __repr__(self) -> str:
        options = self._options
        names = [repr(name) for name in list(options.sources)[:_PARTS_SHOWN]]
        if len(options.sources) > _PARTS_SHOWN:
            names.append(f"and {len(options.sources) - _PARTS_SHOWN:,} more")
        facts = [f"parts=[{', '.join(names)}]", f"unit={options.unit!r}"]
        if options.temperature is not None:
            facts.append(f"temperature={float(options.temperature):g}")
        if len(options.written) > 1:
            facts.append(f"{len(options.written):,} stages")
        return f"{type(self).__name__}({', '.join(facts)})"

    def __bool__(self) -> bool:
        # Python would otherwise ask `__len__`, which may raise.
        return True


class Size(NamedTuple):
    """All that the turns of a mix depend on, of one part."""

    examples: int | None  # None if it is infinite
    tokens: int | None  # or in a mix by targets, those; None if they are not known
    mean_tokens: Fraction | None = None  # of a `Rolling`'s first wave, since it has neither

    @staticmethod
    def of(dataset: Dataset, unit: str) -> "Size":
        return Size(None if dataset.is_endless else len(dataset), tokens_in(dataset, unit))


def tokens_in(dataset: Dataset, unit: str) -> int | None:
    """The tokens of a dataset that a mix with that unit counts."""
    return targets.count(dataset) if unit == "targets" else dataset.token_count


Sizes = Mapping[Any, Size]  # of all parts, by name, in order


@dataclasses.dataclass(frozen=True, eq=False)
class MixOptions:
    """A mix's checked arguments, and the order that they give once its parts are open.

    The defaults are those of a bare source.

    Attributes:
      sources: The parts by name, sorted. A part's place here is its number.
      written: The weights as the user wrote them, by the position at which each stage starts. Under
        a temperature they are equal, and `weights` gives the real ones.
      labels: The parts' names, in the order that numbers them for `label`.
      epochs: The loader's own argument. It ends a bare source. Unlike a cap it is in no state, so
        that it may be raised at any time.
      steering: The changes that have been made to the running loader.
    """

    sources: Mapping[Any, Any]
    written: dict[int, Weights]
    temperature: Fraction | None = None
    unit: str = "examples"
    max_epochs: Mapping[Any, Fraction] = dataclasses.field(default_factory=dict)
    label: str | None = None
    labels: Sequence[str] = ()
    exact: bool = False
    epochs: int | None = None
    steering: Steering = NO_STEERING

    @property
    def is_bare(self) -> bool:
        """Whether it stands for a bare source, which differs in its `epochs` and in its state."""
        return None in self.sources

    @functools.cached_property
    def rolling_names(self) -> list[str | None]:
        """Those of the parts that are a `Rolling`."""
        return [name for name, source in self.sources.items() if isinstance(source, Rolling)]

    def check_needs_no_length(self) -> None:
        """Refuses the arguments that need the length of a `Rolling`, which nobody knows ahead."""
        for name in self.rolling_names:
            if self.is_bare and self.epochs is not None:
                raise ConfigError(
                    f"epochs is {self.epochs}, but a Rolling has no length until all its waves are "
                    "built. Pass epochs=None, and count the steps; or to evaluate, read the files "
                    "without a Rolling."
                )
            lacks_one = f'needs the length of part "{name}", which is a Rolling and has none.'
            if self.temperature is not None:
                raise ConfigError(f"temperature {lacks_one} Give weights instead.")
            if name in self.max_epochs:
                raise ConfigError(
                    f"max_epochs {lacks_one} Give max_epochs for the other parts only, by name, "
                    "and give the loader epochs=None."
                )

    # Whose turn each position is.

    @functools.cached_property
    def first_read(self) -> dict[str | None, int]:
        """For each part that a stage or a change of weights reads, where the first such starts."""
        starts: dict[str | None, int] = {}
        for start, weights in self.written.items():
            for name in sorted(weights.keys() - starts.keys()):
                starts[name] = start
        for name, start in self.steering.first_read.items():
            starts[name] = min(start, starts.get(name, start))
        return starts

    def weights(self, sizes: Sizes) -> dict[int, Weights]:
        """Each stage's weights, in the mix's unit."""
        if self.temperature is None:
            return self.written
        in_unit = {name: self._size_in_unit(name, size) for name, size in sizes.items()}
        return {0: by_temperature(in_unit, self.temperature)}

    def _size_in_unit(self, name: str, size: Size) -> int:
        if self.unit == "examples":
            return _length(name, size, "temperature")
        return _tokens(name, size, self.unit)

    def in_examples(self, sizes: Sizes) -> dict[int, dict[int, Fraction]]:
        """Each stage's weights as shares of examples, by the part's number."""
        return weights_in_examples(self.weights(sizes), self.unit, sizes)

    def caps(self, sizes: Sizes, resumption: Resumption) -> dict[int, int]:
        """The count at which each part with a `max_epochs` stops, by the part's number."""
        caps = {}
        for number, (name, size) in enumerate(sizes.items()):
            if name not in self.max_epochs or name not in self.first_read:
                continue
            length = _length(name, size, "max_epochs")
            allowed = int(self.max_epochs[name] * length)
            if not allowed:
                raise ConfigError(
                    f'max_epochs is {float(self.max_epochs[name]):g} for part "{name}", which is '
                    f"less than one of its {length} examples. Raise it, or give that part the "
                    "weight 0."
                )
            given_already = resumption.counts.get(name, 0)
            caps[number] = max(resumption.limit(name, allowed, length), given_already)
        return caps

    def stages(
        self, sizes: Sizes, resumption: Resumption = AT_THE_START, origin: Origin | None = None
    ) -> Stages:
        """Which part each position takes from; or with an `origin`, each position from there on."""
        schedule = self.weights(sizes)
        stages = steered_stages(
            schedule,
            self.steering,
            origin or first_origin(self.steering, resumption, list(sizes)),
            unit=self.unit,
            sizes=sizes,
            caps=self.caps(sizes, resumption),
            exact=self.exact,
        )
        if stages.end is not None and stages.end < max(schedule):
            cut_off = min(start for start in schedule if start > stages.end)
            raise ConfigError(
                f"the mix ends at position {stages.end}, where all parts of its stage have reached "
                f"their max_epochs, so the stage at position {cut_off} would never begin. Start "
                f"that stage at {stages.end} or earlier, leave it out, or allow more epochs. To "
                "evaluate every part once, give that loader a mix with no weights."
            )
        return stages

    # Where the stream ends: a `Mix` by its caps, and a bare source by the loader's `epochs`.

    @property
    def end_setting(self) -> str:
        """The argument to raise for a longer stream."""
        return "epochs" if self.is_bare else "max_epochs"

    def may_repeat(self, name: str | None) -> bool:
        """Whether a part may be read for more than one epoch."""
        most_epochs = self.epochs if self.is_bare else self.max_epochs.get(name)
        return most_epochs is None or most_epochs > 1

    def check_epochs(self) -> None:
        """Refuses `epochs` for a `Mix`. One that may end by itself may keep the default of 1."""
        self.check_needs_no_length()
        if self.is_bare or self.epochs is None:
            return
        if self.epochs > 1 or not self.max_epochs:
            raise _no_epochs(self.epochs)

    def end(self, stages: Stages, sizes: Sizes, resumption: Resumption) -> int | None:
        """The position after the stream's last example, or None if it is endless."""
        if self.epochs is None or stages.end is not None:
            return stages.end
        if not self.is_bare:
            raise _no_epochs(self.epochs)

        length = sizes[None].examples
        if length is None:
            return None
        return resumption.limit(None, self.epochs * length, length)


def as_mix(source: Any, epochs: int | None) -> MixOptions:
    """What a loader reads, given its arguments. A bare source is one part, with the name None."""
    if isinstance(source, Mix):
        return dataclasses.replace(source._options, epochs=epochs)
    return MixOptions(sources={None: source}, written={0: {None: Fraction(1)}}, epochs=epochs)


def name_part(name: str | None) -> str:
    """What errors call the part with that name."""
    return "the source" if name is None else f'part "{name}"'


def _no_epochs(epochs: int) -> ConfigError:
    return ConfigError(
        f"epochs is {epochs}, but a Mix has no epochs of its own. Pass epochs=None, and to end it, "
        f"give the Mix max_epochs={epochs}."
    )


def first_origin(steering: Steering, resumption: Resumption, names: list[str | None]) -> Origin:
    """The earliest place from which the turns of these parts are still known."""
    return resumption.origin(names) if steering.fold is None else steering.fold.origin(names)


def steered_stages(
    written: Mapping[int, Weights],
    steering: Steering,
    origin: Origin,
    *,
    unit: str,
    sizes: Sizes,
    caps: Mapping[int, int],
    exact: bool,
) -> Stages:
    """The turns from an origin on. A change of weights holds until the next, or a written stage."""
    first = bisect.bisect_left(
        steering.weights, origin.position, key=lambda change: change.position
    )
    changes = dict(steering.weights[first:])
    in_force = max(start for start in written if start <= origin.position)
    schedule: dict[int, Any] = {
        start: stage for start, stage in written.items() if start >= in_force
    }
    if changes:
        schedule = dict(sorted((schedule | changes).items()))

    for part, cap in caps.items():
        if origin.counts[part] > cap:
            raise ConfigError(
                f"{name_part(list(sizes)[part])} has given more than the {cap} examples that its "
                "max_epochs allows. Raise that."
            )
    in_examples = weights_in_examples(schedule, unit, sizes)
    return Stages(len(sizes), in_examples, caps, exact, origin, carrying=changes)


def weights_in_examples(
    schedule: Mapping[int, Weights], unit: str, sizes: Sizes
) -> dict[int, dict[int, Fraction]]:
    """Each stage's weights as shares of examples, by the part's number."""
    # A part whose examples are twice as long gives its tokens with half as many examples.
    if unit != "examples":
        names_read = sorted(set[str]().union(*schedule.values()))
        mean_tokens = {name: _mean_tokens(name, sizes[name], unit) for name in names_read}
        schedule = {
            start: {name: weight / mean_tokens[name] for name, weight in weights.items()}
            for start, weights in schedule.items()
        }

    numbers = {name: number for number, name in enumerate(sizes)}
    return {
        start: {numbers[name]: weight for name, weight in weights.items()}
        for start, weights in schedule.items()
    }


def _mean_tokens(name: str, size: Size, unit: str) -> Fraction:
    if size.mean_tokens is not None:
        return size.mean_tokens
    return Fraction(_tokens(name, size, unit), _length(name, size, f'unit="{unit}"'))


def _tokens(name: str, size: Size, unit: str) -> int:
    """A part's number of tokens, which must be known."""
    if not size.tokens:
        raise ConfigError(
            f'unit="{unit}" needs each part\'s number of {unit}, but part "{name}" has none that '
            "is known. A Pack knows its tokens, as do the results of hg.sources.tokenized, "
            "documents and tokens, but a map of one may change them. Map before you tokenize or "
            'pack, or weigh with unit="examples".'
        )
    return size.tokens


def _length(name: str, size: Size, needed_by: str) -> int:
    """A part's number of examples, which the argument `needed_by` cannot do without."""
    if size.examples is None:
        raise ConfigError(
            f'{needed_by} needs the length of part "{name}", which is infinite. Leave out its '
            ".repeat()."
        )
    if not size.examples:
        raise ConfigError(
            f'{needed_by} needs the length of part "{name}", which is empty. Leave out that part.'
        )
    return size.examples


# Checks of arguments. Configuration files use some of them too, before any data is open.


def _check_sources(sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise ConfigError("a Mix needs a mapping from names to sources, with at least one.")
    for name, source in sources.items():
        if not isinstance(name, str):
            raise ConfigError(f"the parts of a Mix are named by strings, not by {name!r}.")
        if isinstance(source, Mix):
            raise ConfigError(f'part "{name}" is a Mix. List its parts in the outer one.')


def checked_temperature(temperature: Any, weights: Any) -> Fraction | None:
    """The temperature as an exact fraction, if there is one."""
    if temperature is None:
        return None
    if weights is not None:
        raise ConfigError("temperature takes the place of weights. Give only one of them.")
    exact = arguments.weight("temperature", temperature)
    if exact < _LOWEST_TEMPERATURE:
        raise ConfigError(
            f"temperature must be 0.01 or more, but is {temperature!r}. With 1, parts are weighed "
            "in proportion to their sizes, and with more, more evenly."
        )
    return exact


def checked_max_epochs(names: Collection[str], given: Any) -> dict[str, Fraction]:
    """The `max_epochs` of each part that has one, as an exact fraction, by sorted name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = dict.fromkeys(names, given)

    max_epochs = {}
    for name, epochs in given.items():
        if name not in names:
            raise ConfigError(f"max_epochs names no part {name!r}. {suggest(name, names)}")
        max_epochs[name] = arguments.weight(f'max_epochs of "{name}"', epochs)
        if not max_epochs[name]:
            raise ConfigError(f'max_epochs is 0 for part "{name}". Give it the weight 0 instead.')
    return dict(sorted(max_epochs.items()))


def label_order(names: Collection[str], schedule: Mapping[int, Weights]) -> list[str]:
    """A mix's `labels`, from its parts' names and its checked weights. It opens no data."""
    as_first_read = [name for weights in schedule.values() for name in sorted(weights)]
    return list(dict.fromkeys([*as_first_read, *sorted(names)]))


# Changes that a configuration file makes to a source that it has opened.


def with_labels(source: Any, labels: Sequence[str]) -> Any:
    """A mix that numbers its parts as the mix with these `labels` does. A bare source is unchanged.

    Parts that the other mix lacks are numbered after all of its parts.
    """
    if not isinstance(source, Mix):
        return source
    return _changed(source, labels=list(dict.fromkeys([*labels, *source.labels])))


def with_epochs(source: Any, epochs: int | None) -> tuple[Any, int | None]:
    """A loader's `source` and `epochs`, for a file, in which `epochs` caps each part of a mix."""
    if epochs is None or not isinstance(source, Mix):
        return source, epochs
    most = Fraction(arguments.whole_number("epochs", epochs, least=1))
    options = source._options
    if options.rolling_names:
        raise ConfigError(
            f'epochs is {epochs}, but part "{options.rolling_names[0]}" is a Rolling, which has no '
            "length until all its waves are built. Pass epochs=None, and count the steps; or to "
            "evaluate, read the files without a Rolling."
        )
    max_epochs = {name: min(options.max_epochs.get(name, most), most) for name in options.sources}
    return _changed(source, max_epochs=max_epochs), None


def _changed(mix: Mix, **changes: Any) -> Mix:
    """A copy of a mix, with other values for some of its options."""
    changed = copy.copy(mix)
    changed._options = dataclasses.replace(mix._options, **changes)
    return changed
