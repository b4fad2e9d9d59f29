"""Tunix's adapter, as far as it runs without Tunix. The rest is in tests/trainers/in_tunix.py."""

from pathlib import Path

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli.checkpoint_files import read_state
from hostglobal.integrations import tunix
from hostglobal.integrations.tunix_losses import Pairs, Rows
from tests.helpers import make_mesh

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROW = {"inputs": [5, 6, -1], "targets": [6, 7, -1], "segment_ids": [1, 1, 0]}
SIDE = {"tokens": [5, 6, 7, 2], "loss_mask": [False, True, True, False]}
PAIR = {"chosen": SIDE, "rejected": SIDE}


def test_padding_becomes_a_token_that_the_model_has():
    row = Rows(vocabulary=8).convert(ROW)
    assert row["inputs"].tolist() == [5, 6, 0] and row["targets"].tolist() == [6, 7, 0]
    assert row["loss_mask"].tolist() == [True, True, False]


def test_a_side_ends_with_its_last_target():
    assert Pairs(vocabulary=8).convert(PAIR)["chosen"]["length"] == 3


@pytest.mark.parametrize(
    ("kind", "example", "message"),
    [
        (Rows(7), ROW, "the token 7, but the model has only 7"),
        (Pairs(7), PAIR, "the token 7, but the model has only 7"),
        (Rows(8), ROW | {"images": []}, "images"),
        (Pairs(8), PAIR | {"images": []}, "images"),
        (Rows(8), SIDE, "Add a pack step"),
        (Pairs(8), ROW, "Add a preferences step"),
        (Pairs(8), np.zeros(3), "Add a preferences step"),
    ],
)
def test_examples_that_tunix_would_misread_are_refused(kind, example, message):
    with pytest.raises(hg.ConfigError, match=message):
        kind.convert(example)


def test_anything_but_a_trainer_of_tunix_is_refused():
    with pytest.raises(hg.ConfigError, match="Pass a PeftTrainer or a DPOTrainer"):
        tunix.train(object(), "data.yaml")


def test_the_state_in_a_frozen_checkpoint_restores():
    """The fixture is never edited. Tunix wrote it, after 3 steps of 8 rows."""
    rows = {"inputs": np.arange(64)[:, None], "targets": np.arange(64)[:, None]}
    with hg.Loader(rows, batch_size=8, mesh=make_mesh()) as loader:
        loader.set_state(read_state(str(FIXTURES / "tunix_checkpoint_v1")).state)
        assert next(loader)["inputs"][:, 0].tolist() == list(range(24, 32))
