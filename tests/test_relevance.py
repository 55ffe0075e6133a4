"""Code that bears on no address costs no steps, and code that does is still followed."""

import pytest
from footprints import footprints, launch_of
from small_kernel import OWN, arguments, infer, ints, source

from master.analysis import steps
from master.analysis.solve.footprints import Footprint
from master.plan.regions import EMPTY

ROUNDS = "x = (x ^ x >> 15) * 0x2c1b3c6d + key; key += x >> 3;" * 20
HELPERS = f"""
constant float TABLE[80] = {{1, 2, 3}};
typedef struct {{ uint x, key; }} State;
float horner(float x, constant float *by, int n) {{
    float sum = 0;
    for (int j = 0; j < n; j++) sum = sum * x + by[j];
    return sum;
}}
float integral(float q) {{
    float sum = 0;
    for (int j = 0; j < 76; j++)
        for (int k = 1; k < 60; k = k * 3 % 61) sum += horner(q * TABLE[j], TABLE, k);
    return sum;
}}
uint hash(uint x, uint key) {{ {ROUNDS} return x; }}
uint draw(State *state) {{ return state->x = hash(state->x, state->key++); }}
void count(int *n) {{ for (int j = 0; j < 3; j++) ++*n; }}
void count_later(int *n) {{ int *alias = n; count(alias); }}
int steps_to(int n) {{ int j = 0; while (true) if (++j >= n) break; return j; }}
"""


def solved(body):
    source = f"{HELPERS} kernel void k(global int *a, global int *b, int n) {{"
    source += f"int i = get_global_id(0); {body} }}"
    return footprints(source, "k", (64,), (8,), arguments(), (range(1, 2),))["a"]


@pytest.mark.parametrize(
    "body",
    [
        "a[i] = integral(i) + integral(n);",
        "float t = 0; for (int j = 0; j < n; j++) t += integral(j); a[i] = t;",
        "State s = {i, n}; for (int j = 0; j < 50; j++) b[i] += draw(&s); a[i] = draw(&s);",
        "uint x = i; for (int j = 1; j < n; j *= 2) x = hash(x, j); a[i] = x;",
    ],
)
def test_it_is_skipped(body):
    with steps.StepBudget(10_000) as budget:
        assert solved(body) == Footprint(EMPTY, ints(OWN), ints(OWN))
    assert budget.spent > 0 and not budget.ran_out


@pytest.mark.parametrize(
    "body",
    [
        "count(&i); a[i] = 1;",
        "count_later(&i); a[i] = 1;",
        "int j = i, *p = &j; count(p); a[j] = 1;",
        "int j = 0; count(&j); if (j == 3) i += 3; a[i] = 1;",
        "int j = 0; count(&j); if (j != 3) return; a[i + 3] = 1;",
        "int j = 0; count(&j); for (int k = 0; k < j; k++) i++; a[i] = 1;",
        "struct { int *p; } s = {&i}; count(s.p); a[i] = 1;",
        "a[i + steps_to(3)] = 1;",
        "int j = steps_to(3); a += j; *(a + i) = 1;",
        "int j = steps_to(3); j == 3 && (a[i + 3] = 1);",
    ],
)
def test_it_is_followed(body):
    expected = ints(range(11, 19))
    assert solved(body) == Footprint(EMPTY, expected, expected)


def test_a_deep_nest_of_loops_that_data_ends_is_followed_cheaply():
    heads = "".join(f"for (int k{d} = b[{d}]; k{d} < b[{d} + 8]; k{d}++) {{" for d in range(6))
    ends = "if (step >= n) break; }" * 6
    with steps.StepBudget() as budget:
        found = infer(f"int step = 0; {heads} a[i] += b[k5]; step++; {ends}")
    assert found["a"].writes == ints(OWN) and budget.spent < budget.size / 4


@pytest.mark.parametrize(
    ("body", "is_even", "least"),
    [
        ("a[i] = 1;", True, 0),
        ("for (int j = 0; j < n; j++) for (int k = -2; k <= 2; k++) a[i] += k;", True, 4000),
        ("for (int j = 0; j < n; j++) if (b[j]) break;", False, 1000),
        ("for (int j = 0; j < i; j++) a[i]++;", False, 100),
        ("while (b[i] > a[i]) a[i]++;", False, 100),
    ],
)
def test_loops_tell_how_long_a_work_item_runs(body, is_even, least):
    analysis, compiled, *_ = launch_of(source(body), "k", (64,), (8,), arguments())
    length = analysis.facts(compiled).length
    assert length.is_even == is_even and least < length.nodes({2: 1000}) < 50 * (least + 1)
