"""`windows`: neighbouring examples, stacked. This module has the step, and these do its work:

runs.py             the runs that no window may leave, with seams.py, file_order.py and
                    time_order.py
window_offsets.py   which examples a window holds, counted from its own
window_places.py    where the windows lie in their source
window_stacking.py  makes windows of the examples that they hold
windowed.py         the view
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from hostglobal.base import arguments
from hostglobal.base.arguments import Positive, WindowSize
from hostglobal.base.errors import ConfigError
from hostglobal.data import within_waves
from hostglobal.data.dataset import Dataset
from hostglobal.data.step import Step
from hostglobal.data.views import lineage
from hostglobal.data.views.runs import SCATTERED_RUNS, Runs, refuse_if_dealt_out
from hostglobal.data.views.window_offsets import checked_size, offsets_on
from hostglobal.data.views.window_places import Fitting, Padded
from hostglobal.data.views.window_stacking import refuse_masked_examples
from hostglobal.data.views.windowed import Windowed


@dataclasses.dataclass(frozen=True)
class Windows(Step):
    """A view whose examples are windows of consecutive ones, with their columns stacked.

    No window crosses a gap that a view left, or the end of a LeRobot episode. With `by`, records
    that `select` has sorted are consecutive in their new order. A `Lazy` stays lazy. The view's
    `summary` has the number of `windows`, of the source's `examples`, and of those that are
    `unused` by any window.

    Args:
      size: The examples in a window; or the offsets to stack for some columns, such as
        `{"state": [-1, 0]}`. Any other column then has its value at offset 0.
      by: A column, such as an episode's id. No window crosses a change in it.
      stride: How far apart windows are, counted from the first of each run.
      edge: `"drop"` keeps only the windows that fit in their run. `"pad"` gives one for every
        `stride`-th example, and repeats the run's nearest example where it does not fit. It marks
        those places in `NAME_is_pad` for each column that `size` names, or else in `is_pad`.
      across_files: Whether a window may go on into the next file. By default it may not, and
        a value of `by` or a coordinate of `xarray` that goes on there is an error.
      allow: `"scattered-runs"` accepts a value of `by` that comes back after another's, and a
        source whose records a split, `groups` or `select` has scattered.

    Raises:
      ConfigError: Windows would be lost, and neither argument says that this is meant; or they
        would cross files whose numbers or times are out of order. Or `size` names a column that the
        source lacks, or padding would replace one that it has.
      SourceError: No run of examples is long enough.

    Example:
      >>> steps = hg.sources.of({"episode": np.arange(100) // 20, "time": np.arange(100) % 20})
      >>> clips = steps.windows(16, by="episode", stride=4)
      >>> chunks = steps.windows({"time": range(-1, 8)}, by="episode", edge="pad")
    """

    size: WindowSize
    by: str | None = None
    stride: Positive = 1
    _: dataclasses.KW_ONLY
    edge: Literal["drop", "pad"] = "drop"
    across_files: bool | None = None
    allow: str | Sequence[str] | None = None

    name = "windows"
    joins_records = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checked_size(self.size))
        arguments.one_of("edge", self.edge, ["drop", "pad"])
        arguments.whole_number("stride", self.stride, least=1)
        arguments.allowed(self.allow, [SCATTERED_RUNS])
        if not isinstance(self.by, str | None):
            raise ConfigError(f"by must be the name of a column, but is {self.by!r:.80}.")
        if not isinstance(self.across_files, bool | None):
            raise ConfigError(
                f"across_files must be True or False, but is {self.across_files!r:.80}."
            )

    @property
    def treats_files_alone(self) -> bool:
        return not self.across_files

    def apply(self, dataset: Dataset) -> Dataset:
        joined = lineage.joined_records(dataset)
        if joined:
            raise ConfigError(
                f"{joined} are not single records, so they have no windows. Take the windows of "
                "their source."
            )

        offsets = offsets_on(dataset, checked_size(self.size), is_padded=self.edge == "pad")
        runs = Runs(dataset, self.by)
        if offsets.span > 1:  # no window of one example is lost, wherever runs end
            self._refuse_lost_windows(dataset, runs)
        if dataset.storage.is_in_memory:
            refuse_masked_examples(dataset, offsets)

        across_files = bool(self.across_files)
        places_type = Padded if offsets.is_padded else Fitting
        places = places_type(dataset, runs, offsets, int(self.stride), across_files)
        return Windowed(dataset, places, across_files)

    def _refuse_lost_windows(self, dataset: Dataset, runs: Runs) -> None:
        """Raises if the order of the records cuts runs short, and no argument says that it may."""
        across_files = bool(self.across_files)
        if across_files:
            runs.refuse_if_files_are_misordered()
        if SCATTERED_RUNS not in arguments.allowed(self.allow, [SCATTERED_RUNS]):
            refuse_if_dealt_out(dataset, self.by)
            runs.refuse_unclear_seams(across_files)
            if self.by is not None:
                runs.refuse_if_scattered(across_files)
            if across_files:
                runs.refuse_if_time_goes_back()

        if self.across_files is not None:
            return
        if self.by is not None:
            runs.refuse_if_cut_by_files()
        elif not within_waves.is_in_wave():  # there, no window can cross files
            runs.refuse_if_a_series_is_cut_by_files()
