"""A `Rolling` on real hosts."""

import time

import jax
import pytest

import hostglobal as hg
from tests.helpers import drain, make_mesh
from tests.loader.rolling import model
from tests.loader.rolling.model import good_rows, load, take
from tests.loader.rolling.test_waves import working


def use_own_cache(folder):
    hg.configure(cache=folder / f"cache-{jax.process_count()}-{jax.process_index()}")


@pytest.mark.parametrize("shuffle", [True, hg.Blocks(2, size=2)], ids=["whole", "blocks"])
def test_a_run_moves_between_topologies_with_the_same_batches(run_hosts, tmp_path, shuffle):
    ids = model.write(tmp_path / "data", [5, 0, 1, 9, 2, 0, 7])

    def run(mesh, steps, state, prefetch):
        rolling = hg.Rolling(tmp_path / "data", good_rows, files=2)
        options = {"shuffle": shuffle, "prefetch": prefetch, "partition": "batch"}
        with load(rolling, mesh=make_mesh(**mesh), **options) as loader:
            if state is not None:
                loader.set_state(state)
            return take(loader, steps), loader.get_state()

    def with_shared_cache(*args):
        hg.configure(cache=tmp_path / "shared")
        return run(*args)

    def with_own_caches(*args):
        use_own_cache(tmp_path)
        return run(*args)

    expected, last_state = run({"data": 1}, 14, None, 2)
    if shuffle is True:
        assert expected == model.expected(model.rows_of_waves(ids, 2), 56, shuffle=True)

    first = run_hosts(with_shared_cache, hosts=2, devices=2, args=({"data": 4}, 3, None, 0))
    (rows, state), other = first
    assert rows == expected[:12] and other == (rows, state)
    rest = run_hosts(with_own_caches, hosts=4, args=({"model": 2, "data": 2}, 11, state, 4))
    assert rest == [(expected[12:], last_state)] * 4


def outcome_on_hosts(run_hosts, folder, function, before=lambda loader: None, **options):
    """How many of 6 steps each host takes, and its error. Each of 3 waves has 2 steps."""
    model.write(folder / "data", [8, 8, 8])

    def host():
        use_own_cache(folder)
        rolling = hg.Rolling(folder / "data", function, files=1)
        with load(rolling, mesh=make_mesh(), **options) as loader:
            before(loader)
            batches, error = drain(next(loader) for _ in range(6))
        return len(batches), error and f"{type(error).__name__}: {error}"

    return run_hosts(host)


def is_late_wave_on_host_1(files):
    return jax.process_index() == 1 and model.number_of(files[0]) == model.waves_of(3, 1)[1][0]


@pytest.mark.parametrize("change", ["fewer", "others"])
def test_hosts_that_build_a_wave_differently_stop_before_any_row_of_it(run_hosts, tmp_path, change):
    def function(files):
        banned = 100 * model.number_of(files[0]) + 3
        if not is_late_wave_on_host_1(files):
            return good_rows(files)
        if change == "fewer":
            return good_rows(files).filter([("id", "!=", banned)])
        return hg.sources.jsonl(files).filter([("id", "!=", banned)])

    for steps, error in outcome_on_hosts(run_hosts, tmp_path, function):
        assert steps == 2
        assert error.startswith("HostMismatchError: at step 2, hosts disagree on a wave")
        assert "host 0   wave 1 has 8 examples after 8" in error


@pytest.mark.parametrize("while_", ["reading", "seeking"])
def test_hosts_wait_past_the_timeout_for_a_peer_whose_wave_gets_on(run_hosts, tmp_path, while_):
    def function(files):
        if is_late_wave_on_host_1(files):
            working(seconds=4.5)
        return good_rows(files)

    def before(loader):
        if while_ == "seeking":
            loader.seek(3)

    assert outcome_on_hosts(run_hosts, tmp_path, function, before, timeout=2) == [(6, None)] * 2


def test_a_peer_whose_wave_is_stuck_times_out_on_every_host(run_hosts, tmp_path):
    def function(files):
        if is_late_wave_on_host_1(files):
            working(seconds=0.5)
            time.sleep(20)
        return good_rows(files)

    for steps, error in outcome_on_hosts(run_hosts, tmp_path, function, timeout=2):
        assert steps == 2
        assert "host 1 had no batch" in error or "wave 1 has made no progress" in error
