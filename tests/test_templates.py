"""A kernel is traced once for many values of its scalars, and its footprints stay exact."""

import asyncio
import threading

import numpy as np
import pytest
from footprints import Series, footprints, launch_of

from master.analysis.pieces import ArrayTraits, Cutter
from master.ops.user.survey import Surveys
from master.plan.regions import Region

N = 24
ARRAYS = [np.empty(4 * N * N, np.int32) for _ in "ab"]
VALUES = range(1, N - 1)
EACH = len(VALUES)  # a class for each value


def source(body):
    head = "typedef struct { float time; int step; } Clock;"
    head += " kernel void k(global int *a, global int *b, int n, int t, Clock clock)"
    return f"{head} {{ int x = get_global_id(0), y = get_global_id(1), i = y * n + x; {body} }}"


def arguments(t):
    clock = np.array([(t / 7, t)], [("time", np.float32), ("step", np.int32)])[0]
    return *ARRAYS, np.int32(N), np.int32(t), clock


def whole_square(_):
    return (N, N), (4, 2), None


def run(body, values, range_of=whole_square):
    """Checks each launch against a trace of that launch alone."""
    series = Series(source(body), "k")
    for t in values:
        size, local, offset = range_of(t)
        across, down = (range(n // each) for n, each in zip(size, local))
        blocks = (across, down), (across[-1:], down[len(down) // 2 :])
        for block, found in zip(
            blocks, series.footprints(size, local, arguments(t), blocks, offset)
        ):
            alone = footprints(source(body), "k", size, local, arguments(t), block, offset)
            assert found == alone, (t, block)
    return series


# With the most classes that the launches after the first may fall into.
TRACED_ONCE = {
    # Scalars that bear on no index
    "b[i] = a[i] + t + clock.time;": 1,
    "b[i] = t % 3 ? a[i] : -a[i];": 3,
    "int w = t & 1 ? 1 : t & 2 ? 2 : 3; b[i] = w * a[i];": 1,
    # Few classes
    "if ((x + y + t) & 1) b[i] = a[i];": 2,
    "if ((x + y + t) % 2 == 0) b[i] = a[i];": 2,
    "if (((x ^ y ^ clock.step) & 1) == 0) b[i] = 1;": 2,
    "if ((x + y) % 3 == t % 3) b[i] = 1;": 3,
    "if ((x + t) / 2 % 2) b[i] = 1;": 4,
    "b[(t + 1) % 3 * n * n + i] = b[t % 3 * n * n + i];": 3,
    "b[y * n + (2 * x + (y + t) % 2)] = 1;": 2,
    "if (t % 10 == 0) b[t + x] = 1;": 3,
    "if (x < 4 * t) b[i] = 1;": 5,
    "b[i] = t > 5 ? a[i] : a[i + 1];": 2,
    # Offsets, strides, bounds and conditions
    "b[i] = a[i + 1]; if (x == 3 && y == 20) a[t] = 1;": EACH,
    "b[clock.step * n + x] = a[i];": EACH,
    "b[i] = a[x * t + y];": EACH,
    "b[i] = a[y * n + (x + t) % n];": EACH,
    "b[i] = a[y * n + clamp(x - t, 0, n - 1)];": EACH,
    "b[i] = a[i / t] + a[i % t];": EACH,
    "b[i] = a[(uint)(n - t - 1) * n + x];": EACH,
    "b[i] = a[i ^ (1 << t % 6)];": 6,
    "if (x > t && y > t) a[i] -= a[y * n + t] * a[t * n + x];": EACH,
    "if (y != t && x >= y - t) a[i] -= a[t * n + x];": EACH,
    "for (int j = t; j < n; j++) b[i] += a[y * n + j];": EACH,
    "for (uint j = 0; j < t; j++) b[i] += a[j * n + x];": EACH,
    "for (int j = x; j < n; j += t) b[y * n + j] = 1;": EACH,
    "b[t + (a[i] & 7)] = 1;": EACH,
    "int at = 1; while (at < n) at = 2 * at + (a[at] > i); b[t] = at;": EACH,
    "atomic_inc(b + t + x / 8);": EACH,
}
# A symbolic trace would lose something here, unless it follows a branch or fixes the scalar.
TRACED_AGAIN = [
    "for (int j = 1; j < t; j *= 2) b[j * n + x] = 1;",
    "if (t % 4 == 2) b[i] = atomic_inc(a); else b[i] = a[i];",
    "if (t % 4 == 0) b[a[i]] = 1; else b[i] = 1;",
    "if (t > 9) __builtin_memset(b, 0, 4); b[i] = 1;",
    "switch (t % 3) { case 0: b[i] = atomic_inc(a); break; default: b[i] = 1; }",
    "b[i] = a[(int)(x * clock.time)];",
    "b[i] = a[popcount(t) + i];",
    "int table[4] = {1, 5, 9, 2}; if (t < 4) b[table[t] + i] = 1;",
]


@pytest.mark.parametrize("body", TRACED_ONCE)
def test_new_values_are_not_traced(body):
    series = run(body, VALUES)
    assert series.templates.traced <= 2
    assert len(series.classes) <= 1 + TRACED_ONCE[body]


@pytest.mark.parametrize("body", TRACED_AGAIN)
def test_tightness_is_not_given_up_for_a_template(body):
    run(body, VALUES)


def test_a_loop_that_is_too_long_to_unroll_at_first_is_unrolled_when_it_is_short():
    run("int at = 0;\nfor (int j = 0; j < t; j++) { b[at] = 1; at += j; }", [200, 100, 90, 5, 7])


def test_a_scalar_that_must_be_fixed_does_not_fix_the_others():
    series = Series(source("b[i] = a[popcount(t) + i] + clock.step;"), "k")
    for step in range(30):
        given = *arguments(3 + step % 2)[:-1], arguments(step)[-1]
        series.footprints((N, N), (4, 2), given, [])
    assert series.templates.traced <= 4


@pytest.mark.parametrize(
    "body", ["if ((x + y + t) % 2) b[i] = 1;", "if (t < 0) a[i] = 1; else b[(i + t) & 63] = 1;"]
)
def test_values_of_any_size_and_sign(body):
    run(body, [1, 2, 0, -1, -2, 7, 65535, 65536, -65537, 1 << 30, 2**31 - 1, -(2**31), 3, -3])


@pytest.mark.parametrize(
    ("body", "range_of"),
    [
        ("a[i + (t + 1) * (n + 1)] -= a[t * n + x];", lambda t: ((N - t, N - t), (1, 1), None)),
        ("a[i] -= a[y * n + t] * a[t * n + x];", lambda t: ((N - t, N - t), (1, 1), (t, t))),
        (
            "b[get_group_id(0) * n + get_local_id(0)] = a[get_global_size(0) - x + t];",
            lambda t: ((2 * t, 2), (t, 1), None),
        ),
        (
            "for (int j = x; j < n * n; j += get_global_size(0)) b[j] = a[get_num_groups(0)];",
            lambda t: ((4 * t, 1), (4, 1), None),
        ),
    ],
)
def test_a_range_that_changes_is_not_traced(body, range_of):
    assert run(body, VALUES, range_of).templates.traced <= 3


def sound_and_looser(body, values):
    """Runs launches that may be widened. Returns their series, and the most bytes that it adds."""
    series, added = Series(source(body), "k", may_widen=True), 0
    blocks = (range(6), range(12)), (range(1), range(10, 11))
    for t in values:
        for block, found in zip(blocks, series.footprints((N, N), (4, 2), arguments(t), blocks)):
            alone = footprints(source(body), "k", (N, N), (4, 2), arguments(t), block)
            for wide, exact in zip(found.values(), alone.values()):
                assert not (exact.reads - wide.reads or exact.writes - wide.writes), (t, block)
                assert not wide.overwrites - exact.overwrites, (t, block)
                added = max(added, (wide.reads - exact.reads | wide.writes - exact.writes).nbytes)
    return series, added


@pytest.mark.parametrize(
    "body",
    [
        "a[i] += 1; if (i == 20 * n + 3) b[t] = a[i];",
        "if (x == 3 && y == 20) { b[2 * t + 1] = b[2 * t - 1]; b[2 * t] = 1; }",
        "a[i] += b[clock.step];",
        "if ((x + y + t) & 1) a[i] = 1; if (x == 3 && y == 20) b[t] = 1;",
    ],
)
def test_launches_that_record_one_value_each_come_to_share_a_class(body):
    series, added = sound_and_looser(body, [*range(1, 30), *range(250, 262)])
    assert len(series.classes) <= 16 and 0 < added <= 4096


@pytest.mark.parametrize(
    "body",
    [
        "if (x == 3) b[t + y * 30] = 1;",
        "atomic_inc(b + t);",
        "a[i] = b[t - 1]; if (i == 0) b[t] = 1;",
        "if (x > t && y > t) a[i] -= a[y * n + t] * a[t * n + x];",
        "if (x == t && y == 0) b[t] = 1;",
    ],
)
def test_nothing_is_widened_that_work_groups_share_or_that_gains_nothing(body):
    assert sound_and_looser(body, range(1, 30))[1] == 0


def surveyed(body, values, may_widen=()):
    """Each launch's class and survey. Only those of the values in `may_widen` need not be exact."""
    launches = [launch_of(source(body), "k", (N, N), (4, 2), arguments(t)) for t in values]
    surveys = Surveys(launches[0][0])

    async def survey(exact, _, compiled, whole, given, arrays):
        launch = (compiled,), whole, tuple(ArrayTraits(n, True, True) for _, n in arrays)
        found = await surveys.get(launch, given, exact)
        await found.ask(Cutter.best_axis, 3)
        assert found.scalars in surveys.classes(given)
        return found.scalars, found

    async def in_turn():
        return [await survey(t not in may_widen, *each) for t, each in zip(values, launches)]

    return asyncio.run(in_turn())


def test_launches_of_one_class_share_a_survey():
    _, odd, even, *later = surveyed("if ((x + y + t) & 1) b[i] = a[i];", range(1, 12))
    assert odd[0] != even[0] and later == [odd, even] * 4


def test_a_widened_survey_serves_the_launches_after_it():
    found = surveyed("if (i == 0) b[t] = 1;", range(1, 30), may_widen=range(30))
    assert len(set(found[15:])) == 1


def test_a_plan_is_never_kept_for_launches_that_its_survey_does_not_cover():
    """While one launch is planned, others may push its exact survey out and leave a widened one."""
    values = [*range(1, 70), 5]
    found = surveyed("if (i == 0) b[t] = 1;", values, may_widen=range(30))
    assert found[-1][0] == found[28][0] != found[4][0]
    for t, (scalars, _) in zip(values, found):
        for survey in {survey for _, survey in found if survey.scalars == scalars}:
            assert not Region.span(4 * t, 4 * t + 4) - survey.cutter.overall[1].writes


def test_surveys_that_are_quick_to_make_are_kept_only_if_they_are_wanted_again():
    found = [survey for _, survey in surveyed("b[t] = a[i];", [*range(1, 61)] * 3)]
    assert found[10] is not found[70]
    assert found[60:120] == found[120:]


def test_a_new_value_starts_no_thread_and_solves_only_its_own_buffer(monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: started.append(it.name) or start(it))
    cutters = [survey.cutter for _, survey in surveyed("b[t] = a[i + 1];", range(1, 30))]
    assert started.count("clspan helper") <= 4
    assert [each.overall[1].writes.start for each in cutters] == list(range(4, 120, 4))
    assert all(each.overall[0] is cutters[0].overall[0] for each in cutters)
