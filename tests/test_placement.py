"""When cluster arrays move to other shares."""

import random

import pytest

from master.plan.placement import Split

EVEN, ALONE = {"a": 0.5, "b": 0.5}, {"a": 1}


def moves(shares, launches, move_seconds=0.01, batch=1):
    """After how many launches the shares change. A launch is its seconds on each device alone."""
    split, found = Split(shares), {}
    for start in range(0, len(launches), batch):
        timed = launches[start : start + batch]
        paces = {d: sum(each[d] for each in timed) / len(timed) for d in timed[0]}
        total = sum(1 / pace for pace in paces.values())
        split = split.reviewed(
            Split({device: 1 / pace / total for device, pace in paces.items()}),
            len(timed),
            lambda shares, paces=paces: max(share * paces[d] for d, share in shares.items()),
            lambda _: move_seconds,
        )
        if split.shares is not shares:
            shares = found[start + len(timed)] = split.shares
    return found


def steps(count, a, b):
    return [{"a": a, "b": b}] * count


def test_arrays_move_only_once_that_would_have_paid():
    assert list(moves(ALONE, steps(999, 0.1, 0.1), 0.1)) == [1]
    assert list(moves(ALONE, steps(999, 0.1, 0.1), 10)) == [32]
    assert list(moves(EVEN, steps(999, 0.1, 0.6), 0.1)) == [4]
    assert not moves(EVEN, steps(999, 0.1, 0.12), 0.1)


def test_kernels_that_disagree_do_not_move_arrays_back_and_forth():
    assert not moves(EVEN, (steps(1, 0.01, 0.06) + steps(1, 0.06, 0.01)) * 500)


@pytest.mark.parametrize("batch", [1, 5, 25])
def test_a_lasting_change_is_followed_however_often_it_is_looked_at(batch):
    ((when, shares),) = moves(
        EVEN, steps(100, 0.02, 0.02) + steps(900, 0.02, 0.04), 0, batch
    ).items()
    assert 154 <= when < 154 + batch
    assert shares == pytest.approx({"a": 2 / 3, "b": 1 / 3})


def test_planning_without_new_timings_changes_nothing():
    split = Split(EVEN)
    assert split.reviewed(Split(ALONE), 0, len, len) == split


@pytest.mark.parametrize("batch", [1, 5])
def test_stalls_and_jitter_are_not_followed(batch):
    chance = random.Random(0)

    def seconds():
        return 0.02 * chance.lognormvariate(0, 0.25) + 2 * (chance.random() < 0.005)

    assert not moves(EVEN, [{"a": seconds(), "b": seconds()} for _ in range(3000)], 0.01, batch)


def test_load_that_wanders_between_devices_is_followed_ever_less():
    wandering = (steps(100, 0.02, 0.04) + steps(100, 0.04, 0.02)) * 20
    times = list(moves(EVEN, wandering + steps(2000, 0.06, 0.01)))
    assert len([when for when in times if when <= len(wandering)]) <= 5
    assert times[-1] > len(wandering)


def test_a_launch_on_part_of_an_array_runs_where_that_lies():
    split = Split({"a": 0.25, "b": 0.25, "c": 0.5})
    assert split.shares_of((0, 0.2)) == {"a": 1}
    assert split.shares_of((0.25, 0.75)) == {"b": 0.5, "c": 0.5}
    assert split.shares_of((0.01, 0.99)) == split.shares
