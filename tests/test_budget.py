"""All the analysis of a launch shares one budget of steps. No driver is needed."""

import os
import subprocess
import sys

import hard_kernels
import numpy as np
import pytest
from footprints import traced
from typical_kernels import LAUNCHES

from master.analysis import steps
from master.analysis.pieces import ArrayTraits, PieceLimits
from master.ops.user.survey import Survey
from master.plan.regions import Region

N = 768
ROOMY = PieceLimits(1 << 40, 1 << 40, 4096, may_be_sparse=False, may_shift=True, is_far=True)


def planned(source, kernel, size, local, arguments, offset=None, limits=ROOMY, allowed=steps.USUAL):
    """Does all that planning for three devices would."""
    with steps.StepBudget(allowed) as budget:
        trace, whole, arrays = traced(source, kernel, size, local, arguments, offset)
        operands = [ArrayTraits(nbytes, is_resident=False, is_written=True) for _, nbytes in arrays]
        cutter = Survey((), [trace], whole, operands, budget).cutter
        cutter.loads(axis := cutter.best_axis(3), 3)
        blocks = tuple(whole.cut(axis, cutter.thrifty_count(axis, 6, 12)))
        cuts = cutter.pieces(blocks, limits, (), may_cut=True)
    return budget, cutter, [piece for cut in cuts for piece in cut]


def hard(name, **settings):
    arguments = *(np.empty(N, np.int32) for _ in "abc"), np.int32(40)
    return planned(hard_kernels.source(name), "k", (N,), (16,), arguments, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", hard_kernels.SHAPES)
def test_hard_code_keeps_to_the_budget_and_spoils_no_other_array(name):
    budget, cutter, pieces = hard(name)
    assert budget.spent <= 1.05 * steps.USUAL
    assert 2 not in cutter.doubts
    for ((size,), _, (start,)), (_, _, c), _ in pieces:
        assert c.writes == Region.span(4 * start, 4 * (start + size)) and not c.needs


@pytest.mark.slow
def test_hard_code_leaves_steps_for_many_pieces():
    budget, cutter, _ = hard("nested guards with writes")
    with budget:
        for block in cutter.whole.cut(0, 48):
            own = Region.span(4 * block.offset[0], 4 * block.offset[0] + 64)
            a, _, c = cutter.uses(block)
            assert not a.touched - own
            assert c.writes == own and not c.needs


@pytest.mark.parametrize("allowed", [0, 300, 3000, 30_000, 80_000])
def test_running_out_at_any_point_only_widens_and_says_why(allowed):
    it = LAUNCHES["lattice_boltzmann"]
    launch = it.source, it.kernel, it.size, it.local, it.arguments
    (_, exact, _), (budget, cutter, pieces) = planned(*launch), planned(*launch, allowed=allowed)
    assert budget.ran_out
    assert any(why.endswith(steps.RAN_OUT) for why in cutter.doubts.values())
    for block in (piece.range for piece in pieces):
        for wide, narrow in zip(cutter.uses(block), exact.uses(block)):
            assert not (narrow.needs - wide.needs or narrow.writes - wide.writes)
            assert not wide.writes - wide.needs - narrow.writes


@pytest.mark.slow
def test_typical_kernels_are_far_from_running_out():
    for it in LAUNCHES.values():
        budget, _, _ = planned(it.source, it.kernel, it.size, it.local, it.arguments, it.offset)
        assert not budget.ran_out and budget.spent < steps.USUAL / 3, it.kernel


def test_cuts_that_memory_requires_earn_more_steps():
    source = "kernel void k(global int *a) { a[get_global_id(0)] += 1; }"
    launch = source, "k", (1 << 16,), (16,), [np.empty(1 << 16, np.int32)]
    budget, cutter, pieces = planned(*launch, limits=ROOMY._replace(memory=16384), allowed=6000)
    assert budget.spent > 2 * budget.size and len(pieces) >= 64
    assert not (budget.ran_out or cutter.doubts)


@pytest.mark.slow
def test_a_kernel_that_runs_out_is_still_cut_to_fit():
    guards = "".join(f"if (i % {k} != 1) sum += b[i];" for k in range(2, 42))
    source = f"""kernel void k(global int *a, global int *b) {{
        int i = get_global_id(0), sum = 0; {guards} a[i] = sum; }}"""
    arrays = [np.broadcast_to(np.int32(0), 1 << 25) for _ in "ab"]
    limits = ROOMY._replace(memory=8 << 20)
    budget, _, pieces = planned(source, "k", (1 << 25,), (16,), arrays, limits=limits)
    assert budget.ran_out and budget.spent < 2 * steps.USUAL
    for ((size,), _, (start,)), (_, b), _ in pieces:
        assert b.needs == Region.span(4 * start, 4 * (start + size))


def outcome():
    budget, cutter, pieces = hard("nested extremes", allowed=150_000)
    frames = [(f.needs, f.writes) for piece in pieces for f in piece.frames]
    return str((budget.spent, budget.ran_out, cutter.doubts, frames))


@pytest.mark.slow
def test_the_outcome_depends_on_nothing_that_came_before():
    fresh = subprocess.check_output(
        [sys.executable, "-c", "import test_budget; print(test_budget.outcome())"],
        cwd=os.path.dirname(__file__),
        text=True,
    )
    terms_in_use = hard("nested extremes", allowed=50_000), hard("nested guards", allowed=50_000)
    assert outcome() == fresh.strip()
    assert all(budget.ran_out for budget, _, _ in terms_in_use)
