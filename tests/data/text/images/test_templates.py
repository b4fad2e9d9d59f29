"""The masks of real models' templates, on conversations with images."""

import re

import pytest

from tests.data.text.images import proof
from tests.helpers import ROOT


@pytest.mark.program
def test_no_mask_is_wrong_and_the_manual_has_the_counts():
    manual = (ROOT / "docs/reference/chat-templates.md").read_text()
    # Prompts have no mask, and would start each template's process a second time.
    kinds = [kind for kind in proof.KINDS if kind != "a prompt"]
    verdicts = proof.verdicts(kinds)
    assert set(verdicts) == set(kinds)
    for kind, found in verdicts.items():
        assert not {name: each for name, each in found.items() if each.startswith("wrong")}
        refused = [name for name, each in found.items() if each != "right"]
        row = re.search(rf"^\| {kind} \| (\d+) \| (\d+) \|(.*)\|", manual, re.M)
        stated = int(row[1]), int(row[2]), re.findall("`(.*?)`", row[3])
        assert stated == (len(found), len(found) - len(refused), refused)


@pytest.mark.parametrize(
    "wrong",
    [
        ["<u>I1.<i>U1 ask.<e><a>", "A1 say.", "<e>"],
        ["<u>I1.<i>U1 ask.<e>", "<a>A1 say.<e>"],
        ["<u>", "I1.<i>", "U1 ask.<e><a>", "A1 say.<e>"],
        ["<u><i>U1 ask.<e><a>", "A1 say.<e>"],
        ["<u>I2.<i>U1 ask.<e><a>", "A1 say.<e>"],
    ],
)
def test_the_proof_notices_a_wrong_mask_or_image(wrong):
    expected = "one image", "<u><i>U1 ask.<e><a>A1 say.<e>", "<i>", "<u><i>U1 ask.<e><a>"
    assert proof.fault_in(["<u>I1.<i>U1 ask.<e><a>", "A1 say.<e>"], *expected) is None
    assert proof.fault_in(wrong, *expected)
