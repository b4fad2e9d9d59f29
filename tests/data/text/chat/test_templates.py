"""The masks of real models' templates, as they are."""

import re

import pytest

from tests.data.text.chat import proof
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOSTGLOBAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        return proof.verdicts()


@pytest.mark.program
@pytest.mark.parametrize("kind", proof.KINDS)
def test_no_mask_is_wrong_and_the_manual_has_the_counts(verdicts, kind):
    found = verdicts[kind]
    assert not {name: each for name, each in found.items() if each.startswith("wrong")}
    refused = [name for name, each in found.items() if each != "right"]
    right = len(found) - len(refused)
    assert right >= (104 if "turn" in kind else 0.9 * len(found))
    manual = next((ROOT / "docs").rglob("chat-templates.md")).read_text()
    row = re.search(rf"^\| {kind} \| (\d+) \| (\d+) \|(.*)\|", manual, re.M)
    assert (int(row[1]), int(row[2]), re.findall("`(.*?)`", row[3])) == (len(found), right, refused)


@pytest.mark.parametrize(
    "wrong",
    [
        ["<u>U1 ask.<e><a>", "A1 say.", "<e>\n"],
        ["<u>U1 ask.<e><a>", "A1 say.<e>\n"],
        ["<u>U1 ask.<e>", "<a>A1 say.<e>", "\n"],
        ["<u>U1 ask.<e><a>A1 ", "say.<e>", "\n"],
        ["<u>", "U1 ask.<e><a>A1 say.<e>", "\n"],
        ["<u>U1 ask.<e><a>A1 say.<e>\n"],
        ["<u>U1 ask.<e><a>", "A1 say.<e>"],
    ],
)
def test_the_proof_notices_a_wrong_mask(wrong):
    right = ["<u>U1 ask.<e><a>", "A1 say.<e>", "\n"]
    expected = {"text": "".join(right)}, None, {"text": right[0]}
    assert proof.fault_in(right, "one turn", *expected) is None
    assert proof.fault_in(wrong, "one turn", *expected)
