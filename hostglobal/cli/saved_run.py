"""A run as its checkpoint has it, for the commands that take one.

The state is checked against the file's stream just as a loader checks it, but with no mesh. That
gives the stream as it really went, with every change that was made to the running loader.
"""

import functools
from typing import Any, NamedTuple

from hostglobal.base.errors import StateError, printable
from hostglobal.base.permutations import derive_key
from hostglobal.cli.checkpoint_files import Found, read_state
from hostglobal.config.section import Section
from hostglobal.io.storage.listing import shown
from hostglobal.loader.processing import ExampleProcessor
from hostglobal.loader.restoring import restored
from hostglobal.loader.sampled_leaves import sample_leaves
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.state import StreamIdentity
from hostglobal.loader.trials import Runner


class SavedRun(NamedTuple):
    stream: StreamSpec
    position: int  # at which it was saved
    state: Any

    @property
    def step(self) -> int:
        """The number of its next step. It raises if the file lacks the run's batch sizes."""
        return self.stream.step_at(self.position)


def find_state(section: Section, checkpoint: str) -> Found:
    """Reads a checkpoint's state. Call it before opening the data, which may take long."""
    section.configure_process()  # since a URL may need the file's `stores`
    return read_state(checkpoint)


def saved_run(section: Section, stream: StreamSpec, found: Found) -> SavedRun:
    """The run that a state was saved from. It raises if that is not of the file's `stream`."""
    # Examples are sampled if the file's loader would do so. They are compared only with what the
    # state has, so it may have been saved under any `check`.
    sample = None
    if section.settings.check in ("sampled", "all"):
        processor = ExampleProcessor(None, derive_key(stream.seed, "transform"), skips=False)
        sample = functools.partial(sample_leaves, Runner(processor, None), has_peers=False)

    try:
        position, steered = restored(found.state, stream, StreamIdentity(stream, sample))
    except StateError as error:
        error.add_note(
            f"The state is that in {printable(shown(found.path))}. Give the file that its run had, "
            "with the same --loader and --set."
        )
        raise
    return SavedRun(steered, position, found.state)
