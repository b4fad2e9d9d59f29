"""A `Rolling` on real hosts."""

import collections
import time
from unittest import mock

import jax
import pytest

import hostglobal as hg
from hostglobal.base._jax import coordinator_client
from hostglobal.data.formats.records import by_record
from tests.data.text.corpus import write_jsonl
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


def test_a_wave_that_is_empty_on_one_host_is_named_even_if_the_step_spans_epochs(
    run_hosts, tmp_path
):
    model.write(tmp_path / "data", [2, 2, 2])

    def function(files):
        if is_late_wave_on_host_1(files):
            return good_rows(files).filter([("id", "<", 0)])
        return good_rows(files)

    def host():
        use_own_cache(tmp_path)
        rolling = hg.Rolling(tmp_path / "data", function, files=1)
        with load(rolling, mesh=make_mesh(), batch_size=8) as loader:
            _, error = drain(next(loader) for _ in range(1))
        return str(error)

    for error in run_hosts(host):
        assert "host 0   wave 1 has 2 examples after 2" in error
        assert "host 1   wave 2 has 2 examples after 2" in error


def test_hosts_that_share_a_cache_share_the_work_of_each_wave(run_hosts, tmp_path):
    files_per_wave = 40
    for number in range(2 * files_per_wave):
        write_jsonl(tmp_path / f"data/{number:02}.jsonl", [{"id": number}])

    def host(shares_cache):
        if shares_cache:
            hg.configure(cache=tmp_path / "shared")
        else:
            use_own_cache(tmp_path)
        index = by_record._index
        indexed = []

        def function(files):
            has_met = False

            def counted(*args):
                # Both hosts are at work before either has finished a file, as on real machines.
                nonlocal has_met
                if not has_met:
                    has_met = True
                    coordinator_client().wait_at_barrier(f"{shares_cache}{files[0]}", 120_000)
                indexed.append(files[0])
                return index(*args)

            with mock.patch.object(by_record, "_index", counted):
                return hg.sources.jsonl(files)

        rolling = hg.Rolling(tmp_path / "data", function, files=files_per_wave)
        with load(rolling, mesh=make_mesh(), batch_size=8) as loader:
            assert sorted(take(loader, 10)) == list(range(80))
        return list(collections.Counter(indexed).values())

    assert run_hosts(host, args=(False,)) == [[40, 40]] * 2

    # Each takes the files in a random order, so now and then both are on the same one.
    by_host = run_hosts(host, args=(True,))
    first_wave, second_wave = map(sum, zip(*by_host, strict=True))
    assert 40 <= first_wave < 55 and 40 <= second_wave < 55
