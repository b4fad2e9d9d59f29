import gc

import pytest

from hostglobal.base.collector import collecting_seldom


@pytest.mark.parametrize(("own", "within"), [(700, 200_000), (0, 0), (10**6, 10**6)])
def test_the_threshold_is_only_ever_raised_and_is_put_back_after_an_error(own, within):
    before = gc.get_threshold()
    gc.set_threshold(own, 5, 6)
    try:
        with pytest.raises(KeyError), collecting_seldom():
            with collecting_seldom():
                pass
            assert gc.get_threshold() == (within, 5, 6)
            raise KeyError
        assert gc.get_threshold() == (own, 5, 6)
    finally:
        gc.set_threshold(*before)
