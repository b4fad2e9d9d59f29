import pytest

import hostglobal as hg
from hostglobal.base.arguments import allowed

KNOWN = ["equal-leaves", "changed-data:DIGEST"]


def test_allow_is_a_name_or_a_list_of_names():
    assert allowed(None, KNOWN) == allowed((), KNOWN) == set()
    assert allowed("equal-leaves", KNOWN) == {"equal-leaves"}
    both = ["equal-leaves", "changed-data:3f2a"]
    assert allowed(both, KNOWN) == set(both)


@pytest.mark.parametrize(
    ("allow", "message"),
    [
        ("equal_leaves", 'Did you mean "equal-leaves"'),
        ("changed-data", 'Did you mean "changed-data:DIGEST"'),
        ("changed-data:", 'Did you mean "changed-data:DIGEST"'),
        (True, "a name or a list of names"),
    ],
)
def test_any_other_allow_is_refused(allow, message):
    with pytest.raises(hg.ConfigError, match=message):
        allowed(allow, KNOWN)
