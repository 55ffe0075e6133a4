"""The planner, on imaginary arrays and devices."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from master.plan.costs import GRAPH_SECONDS, Choice, Offer, apportion, interleave, levelled
from master.plan.ndrange import choose_local_size
from master.plan.rates import Recurring
from master.plan.regions import Region
from master.plan.slices import Selection
from master.plan.tiles import Extent, choose_tile, deal_in_grid, order_tiles
from master.plan.views import View
from master.plan.windows import ConvShape, Window1D, choose_cuts, cut_layer

offsets = st.frozensets(st.integers(0, 40))


def region_of(members):
    return Region([(each, each + 1) for each in sorted(members)])


def members_of(region):
    return [each for start, stop in region.spans.tolist() for each in range(start, stop)]


@given(offsets, offsets)
def test_regions_behave_as_sets(left, right):
    a, b = region_of(left), region_of(right)
    assert a.nbytes == len(left)
    assert a & b == region_of(left & right)
    assert a | b == region_of(left | right)
    assert a - b == region_of(left - right)


@given(st.integers(0, 2**300), st.integers(0, 2**300), st.integers(-400, 400))
def test_so_do_regions_of_many_spans(first, second, shift):
    left = {n for n in range(300) if (first ^ 3**189) >> n & 1}
    right = {n + shift for n in range(300) if (second ^ 7**106) >> n & 1}
    a, b = region_of(left), region_of(right)
    assert members_of(a & b) == sorted(left & right)
    assert a | b == Region.union([a, b, a & b]) == region_of(left | right)
    assert a - b == region_of(left - right) and not a - (a | b)


@given(offsets, offsets)
def test_packing_a_region_can_be_undone(part, rest):
    layout = region_of(part | rest)
    packed = region_of(part).within(layout)
    assert members_of(packed) == [sorted(part | rest).index(each) for each in sorted(part)]
    assert layout.select(packed) == region_of(part)


@given(offsets, st.integers(1, 9), st.integers(1, 4))
def test_pieces_cover_a_region_within_their_limits(members, max_bytes, max_spans):
    pieces = list(region_of(members).pieces(max_bytes, max_spans))
    assert [each for piece in pieces for each in members_of(piece)] == sorted(members)
    assert all(p.nbytes <= max_bytes and len(p.spans) <= max_spans for p in pieces)


@given(st.data(), array_shapes(min_dims=0, max_dims=3, max_side=60))
def test_a_selection_picks_what_numpy_picks(data, shape):
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    selection = Selection(shape, 4, index)
    assert selection.shape == array[index].shape
    if selection.region:
        packed = array.reshape(-1).view(np.uint8)[members_of(selection.region)]
        box = packed.view(np.int32).reshape(selection.box_shape)
        np.testing.assert_array_equal(box[selection.residue].reshape(selection.shape), array[index])


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=9), st.integers(0, 200))
def test_every_device_gets_a_task(speeds, more):
    counts = apportion(len(speeds) + more, speeds)
    assert sum(counts) == len(speeds) + more
    assert min(counts) >= 1
    assert [interleave(counts).count(owner) for owner in range(len(counts))] == counts


def test_shares_follow_speed():
    assert apportion(70, [6, 1]) == [60, 10]


@pytest.mark.parametrize(
    ("offers", "chosen"),
    [
        ({"slow": Offer(2e-4, 0, 0), "fast": Offer(1e-4, 0, 0)}, ["fast"]),
        ({"slow": Offer(6, 0, 0), "fast": Offer(1, 0, 0)}, ["fast", "slow"]),
        ({"near": Offer(1, 0, 0), "far": Offer(1, 0, 2)}, ["near"]),
        ({"a": Offer(1, 3, 0), "b": Offer(1, 3, 0)}, ["a"]),
    ],
    ids=["tiny job", "large job", "slow link", "bound by the master's link"],
)
def test_a_device_is_used_only_if_it_saves_time(offers, chosen):
    choice = Choice(offers, most=100, always_split=False)
    assert choice.chosen == chosen
    assert set(choice.left_out) == set(offers) - set(chosen)
    assert len(Choice(offers, most=100, always_split=True).chosen) == 2


@given(
    st.builds(Extent, st.integers(1, 4), *[st.integers(1, 300)] * 3),
    st.integers(1, 7),
    st.integers(300, 100_000),
)
def test_tiles_fit_and_cover_the_result_once(whole, devices, room):
    def fits(tile):
        return tile.batch * (tile.m * tile.k + tile.k * tile.n + tile.m * tile.n) <= room

    needed = min(devices, whole.batch * whole.m * whole.n)
    tile = choose_tile(whole, (6, 16), fits, 4 * devices, needed)
    tiles = order_tiles(whole, tile, devices)
    covered = np.zeros(whole[:3], int)
    for each in tiles:
        covered[tuple(slice(axis.start, axis.stop) for axis in each)] += 1
    assert fits(tile)
    assert len(tiles) >= needed
    assert (covered == 1).all()


def test_four_devices_take_a_quadrant_each():
    tiles = order_tiles(Extent(1, 400, 400, 400), Extent(1, 100, 100, 400), 4)
    for first in range(0, 16, 4):
        share = tiles[first : first + 4]
        for axis in ("rows", "columns"):
            assert len(set(itertools.chain(*(getattr(tile, axis) for tile in share)))) == 200


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_views_reshape_exactly_when_numpy_can(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).transpose(order)
    wanted = data.draw(st.sampled_from([(-1,), (1, -1), array.shape[::-1], (*array.shape[:1], -1)]))
    expected = array.reshape(wanted)
    view = View.dense(None, shape).transposed(order).reshaped(expected.shape)
    assert bool(view) == np.shares_memory(array, expected)
    for index in np.ndindex(expected.shape) if view else ():
        assert np.dot(index, view.steps) == expected[index]


@pytest.mark.parametrize(
    ("images", "side", "channels", "axis"),
    [(64, 28, 64, "images"), (1, 1024, 16, "rows"), (1, 7, 1024, "channels")],
)
def test_a_convolution_is_cut_where_least_moves(images, side, channels, axis):
    layer = ConvShape(images, side, side, 1, channels, channels, (Window1D(3, 1, 1, 1, 1),) * 2)
    pieces = cut_layer(layer, choose_cuts(layer, 8, 4, 16, lambda part: True), 16)
    counts = {
        name: len({getattr(p, name) for p in pieces}) for name in ("images", "rows", "channels")
    }
    assert counts == {"images": 1, "rows": 1, "channels": 1, axis: 8}


def chosen(count, **offer):
    return len(Choice(dict.fromkeys(range(count), Offer(**offer)), 10**6, False).chosen)


def test_nodes_are_added_until_the_masters_link_is_full():
    assert 10 <= chosen(256, compute=100, stream=10, setup=0) <= 20
    assert 40 <= chosen(256, compute=100, stream=10, setup=0, trunk_share=0.25) <= 80
    assert chosen(256, compute=0.001, stream=0, setup=0) == 1


def test_an_operand_that_is_relayed_does_not_limit_the_number_of_nodes():
    assert chosen(32, compute=100, stream=0, setup=5) == 4
    assert chosen(32, compute=100, stream=0, setup=5, relays=True) >= 30


@given(
    st.builds(Extent, st.just(1), *[st.integers(1, 1500)] * 3),
    st.sampled_from([(1, 1), (6, 16), (128, 128)]),
    st.lists(st.floats(0.1, 10), min_size=2, max_size=12),
    st.integers(1, 40),
)
def test_a_grid_covers_the_product_once(whole, multiples, speeds, each):
    if dealt := deal_in_grid(whole, multiples, speeds, each, 1e-7):
        covered = np.zeros(whole[1:3], np.int8)
        for _, rows, columns in itertools.chain(*dealt):
            assert rows and columns and rows.stop <= whole.m and columns.stop <= whole.n
            covered[rows.start : rows.stop, columns.start : columns.stop] += 1
        assert (covered == 1).all() and len(dealt) == len(speeds) and all(dealt)


def test_a_grid_follows_speeds_and_gives_each_device_few_panels():
    def dealt(speeds):
        return deal_in_grid(Extent(1, 4096, 4096, 4096), (1, 1), speeds, 16, 4 / 118e6)

    for own in dealt([1 / 46] * 8):
        rows, columns = ({each[axis] for each in own} for axis in (1, 2))
        assert 14 <= len(own) <= 20
        assert sum(map(len, [*rows, *columns])) == pytest.approx(3072, abs=16)
    for speeds in [6, 1, 1], [1] * 13:
        tiles = dealt([speed / 46 for speed in speeds])
        shares = [sum(len(t.rows) * len(t.columns) for t in own) / 4096**2 for own in tiles]
        assert shares == pytest.approx([speed / sum(speeds) for speed in speeds], rel=0.1)


def test_a_queued_stencil_of_ten_milliseconds_uses_many_nodes():
    assert chosen(32, compute=0.32, stream=0, setup=0, halo=3e-4, master=GRAPH_SECONDS) == 32


@pytest.mark.parametrize(
    ("size", "limit", "local"),
    [
        ((1 << 24,), 4096, (256,)),
        ((4096, 4096), 4096, (256, 1)),
        ((64, 64, 64), 4096, (64, 4, 1)),
        ((50_000,), 4096, (200,)),
        ((3000, 3000), 4096, (3000, 1)),
        ((1009, 1009), 4096, (1009, 1)),
        ((514, 514), 4096, (514, 1)),
        ((1009, 1000), 256, (1, 200)),
        ((1009,), 4096, (1,)),
        ((3000, 3000), 12, (12, 1)),
    ],
)
def test_a_chosen_work_group_is_larger_only_where_rows_divide_badly(size, limit, local):
    assert choose_local_size(size, limit, (limit,) * 3) == local


def test_like_devices_are_levelled_unless_they_differ_by_more_than_noise():
    speeds = {"a1": 0.9, "a2": 1.0, "a3": 1.2, "a4": 1.0, "a5": 0.4, "b1": 1.1}
    assert list(levelled(speeds, lambda name: name[0]).values()) == [1, 1, 1, 1, 0.4, 1.1]


def test_a_cost_of_splitting_at_all_does_not_limit_the_devices():
    def chosen(seconds):
        offers = dict.fromkeys(range(8), Offer(seconds, 0, 0, once=0.5))
        return len(Choice(offers, 8, always_split=False).chosen)

    assert (chosen(0.5), chosen(1)) == (1, 8)


def test_only_an_amount_that_keeps_coming_counts_as_recurring():
    amount = Recurring()
    for now, (observed, expected) in enumerate(
        [(9, 0), (7, 0), (8, 7), (0, 0), (5, 0), (5, 0), (5, 5)]
    ):
        amount.observe(observed, now)
        assert amount.current(now) == expected
    assert amount.current(1000) == 0
