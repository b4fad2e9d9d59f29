"""`pipelines/vision_chat.py`, run as its docstring says."""

import pytest

from tests.data.text import corpus
from tests.test_pipelines import launch, no_warning_from_us, numbers  # noqa: F401

pytestmark = pytest.mark.program


def test_the_model_learns_answers_from_their_images(tmp_path, cache_folder):
    corpus.stand_in_for_the_hub(cache_folder)
    printed = launch("vision_chat.py", 2, 1, tmp_path / "out", "--vocabulary", 384, "--steps", 80)
    right, answers = numbers(r"(\d+) of (\d+) held-out", printed)
    (right_if_misled,) = numbers(r"wrong pictures, (\d+)", printed)
    assert answers > 60
    assert right > 0.9 * answers
    assert right_if_misled < 0.4 * answers
