"""The exact footprint of each kind of construct. No driver is needed."""

import time

import pytest
from small_kernel import ALL, OWN, arguments, each, infer, ints, signals

from master.analysis.solve.footprints import Footprint
from master.plan.regions import EMPTY, Region
from master.plan.tasks import Reduction

WRITTEN = {
    # Ids and arguments
    "a[i] = 1;": OWN,
    "a[n - i] = 1;": range(25, 33),
    "a[get_group_id(0) * 100 + get_local_id(0)] = 1;": range(100, 108),
    "a[get_global_size(0) + get_num_groups(0) * get_local_size(0) + i] = 1;": range(136, 144),
    "a[i / 3 * 5 + i % 3] = 1;": each(lambda i: i // 3 * 5 + i % 3),
    "a[(i - 9) & 63] = 1;": [63, *range(7)],
    "a[i ^ 4 ^ n] = 1;": range(32, 40),
    "a[mad24(i, n, 1)] = 1;": each(lambda i: i * 40 + 1),
    "a[i * (i + 1) / 2] = 1;": each(lambda i: i * (i + 1) // 2),
    # Narrow and unsigned types
    "a[(uchar)(i + 244)] = 1;": [*range(252, 256), *range(4)],
    "a[200 + (char)(i + 116)] = 1;": [*range(324, 328), *range(72, 76)],
    "if ((uint)i - 10 < 3) a[i] = 1;": range(10, 13),
    "a[i + 0xffffffffu] = 1;": range(7, 15),
    "((global Nameless *)a)[i].x = 1;": range(17, 33, 2),
    # Macros and helpers
    "a[AT(i, 2)] = 1;": range(88, 96),
    "int2 p = (int2)(i, 2); a[AT(p.x, p.y)] = 1;": range(88, 96),
    "int2 p = (int2)(i, 2); a[FLAT(p)] = 1;": range(88, 96),
    "int2 p = (int2)(2, i); a[LANE(p, 1)] = 1;": OWN,
    "int2 p = (int2)(2, i); a[SWAPPED(p + 0).x] = 1;": OWN,
    "int2 p = (int2)(2, i), *q = &p; a[SECOND(q)] = 1;": OWN,
    "int2 p = (int2)(2, i); __typeof__(p.x) j = p.y; a[j] = 1;": OWN,
    "struct { int x; int2 y; } s = {1, (int2)(2, i)}; a[s.y.y * s.x] = 1.f;": OWN,
    "a[twice(i)] = 1;": range(16, 32, 2),
    "put(a + 100, i);": range(108, 112),
    "row(a, 3)[i] = 1;": range(308, 316),
    "advance(&i); a[i] = 1;": range(13, 21),
    # Loops
    "for (int j = 0; j < 4; j++) a[4 * i + j] = 1;": range(32, 64),
    "for (int j = 0; j < 3; j++) a[j * n + i] = 1;": each(lambda i, j: j * 40 + i, 3),
    "for (int j = i; j < 140; j += get_global_size(0)) a[j] = 1;": [
        *OWN,
        *range(72, 80),
        *range(136, 140),
    ],
    "for (uint j = n; j-- > 0;) a[j] = 1;": range(40),
    "for (int j = 1; j < n; j *= 2) a[j] = 1;": [1, 2, 4, 8, 16, 32],
    "for (int j = i * 10; j < min(i * 10 + 10, 123); j++) a[j] = 1;": range(80, 123),
    "for (int j = 0;; j++) { if (j > 4) break; if (j == 2) continue; a[j] = 1; }": [0, 1, 3, 4],
    "do a[i] = 1; while (i < 0);": OWN,
    "int j = 0; while (j < n) j += 7; a[j] = 1;": [42],
    "int j = 0; WHILE(j < 3) { a[j] = 1; if (++j > 5) break; }": range(3),
    "int j = 0; UP_TO(j, 3) a[j] = 1;": range(3),
    "int j = 0; WHILE(j < 2) for (int k = ({ j++; });; k++) { a[k] = 1; break; }": range(2),
    # Guards and jumps
    "if (i >= 12) return; a[i] = 1;": range(8, 12),
    "if (i < 10 || i == 14) a[i] = 1;": [8, 9, 14],
    "a[i < 12 ? i : i + 100] = 1;": [*range(8, 12), *range(112, 116)],
    "if (b[i]) a[i] = 1; else a[i] = 2;": OWN,
    "switch (i & 3) { case 0: i += 100; case 1: a[i] = 1; break; default: ; }": [9, 13, 108, 112],
    "if (i > 9) goto end; i += 100; end: a[i] = 1;": [*range(10, 16), 108, 109],
    "int j; for (j = 0; j < n; j++) if (j >= i) goto end; j = 99; end: a[j] = 1;": OWN,
    "if (b[i]) goto end; b[i] = 1; end: a[i] = 1;": OWN,
    "a[i] = jumpy(i);": OWN,
    # Where the order is fixed, or does not matter
    "i = next(&i); a[i] = 1;": range(13, 21),
    "a[(next(&i), i)] = 1;": range(13, 21),
    "if (next(&i) && i < 15) a[i] = 1;": [13, 14],
    "a[next(&i) ? i : 0] = 1;": range(13, 21),
    "a[i] = next(&n);": OWN,
    "a[i++] = n++;": OWN,
    "a[twice(i) + twice(n)] = 1;": range(96, 112, 2),
    "Pair p = {i, 0}; a[p.low + next(&p.high)] = 1;": range(13, 21),
    "b[i] = next(&i); a[i] = 1;": range(13, 21),
    "a[next(&i)] = i;": range(13, 21),
    # min, max and clamp
    "a[min(i, 11)] = 1;": range(8, 12),
    "a[max(i - 12, 0)] = 1;": range(4),
    "a[clamp(i * 2, 20, 25)] = 1;": [20, 22, 24, 25],
    # Pointers
    "a += 100; *(a + i) = 1;": range(108, 116),
    "for (global int *p = a + 2 * i; p < a + 2 * i + 2;) *p++ = 1;": range(16, 32),
    "(i < 12 ? a : b)[i] = 1;": range(8, 12),
    "*(global int *)((global char *)a + 8 * i) = 1;": range(16, 32, 2),
    "a[(b + i) - b] = 1;": OWN,
    "View v = {a, n}; v.base[v.pitch + i] = 1;": range(48, 56),
    # Vectors, structs and arrays
    "vstore3((int3)(1), i, a);": range(24, 48),
    "((global int4 *)a)[i] = 1;": range(32, 64),
    "((global int4 *)a)[i].yw = 1;": range(33, 64, 2),
    "((global Item *)a)[i].value[1] = 1;": range(34, 64, 4),
    "((global int (*)[10])a)[i][3] = 1;": range(83, 163, 10),
    "int t[2] = {i, 100}; a[t[0] + t[1]] = 1;": range(108, 116),
    "a[STEPS[i & 3]] = 1;": [0, 100, 300, 700],
    "local int t[3]; async_work_group_strided_copy(a + get_group_id(0), t, 3, 8, 0);": [1, 9, 17],
}
READ = {
    "b[i] = a[i - 1] + a[i + 1];": range(7, 17),
    "b[i] = vload4(i, a + 1).x;": range(33, 65),
    "b[i] = vload_half(2 * i, (global half *)a) + vload_half(2 * i + 1, (global half *)a);": OWN,
    "Item it = ((global Item *)a)[i];": range(32, 64),
    "for (int j = -9; j <= 9; j++) b[i] += a[clamp(i + j, 0, 20)];": range(21),
    "b[i] = i < 10 && a[i];": range(8, 10),
    "b[i] = sizeof a[i];": [],
    "local int t[10]; async_work_group_copy(t, a + get_group_id(0) * 8, 10, 0);": range(8, 18),
    "local int t[8]; t[i & 7] = a[i]; barrier(CLK_LOCAL_MEM_FENCE); b[i] = t[7 - (i & 7)];": OWN,
}
# What may be written, though none of it is sure to be, and words from the reason.
UNSURE = {
    "if (b[i]) a[i] = 1;": (OWN, None),
    "if (b[i]) goto end; a[i] = 1; end:;": (OWN, None),
    "lie(&i); a[i] = 1;": (ALL, "through a pointer"),
    "a[jumpy(i)] = 1;": (ALL, "`goto`"),
    "a[jumpy(i) & 3] = 1;": (range(4), "`goto`"),
    "a[b[i]] = 1;": (ALL, "read from memory"),
    "a[b[i] & 15] = 1;": (range(16), "read from memory"),
    "a[i * 0x20000000] = 1;": (ALL, "overflow"),
    "a[(int)sqrt((float)i)] = 1;": (ALL, "floating-point"),
    "Pun p = {i}; a[p.parts[0]] = 1;": (range(256), "read from memory"),
    "local int t[2]; t[0] = i; barrier(CLK_LOCAL_MEM_FENCE); a[t[0]] = 1;": (ALL, "from memory"),
    "a[(uchar)(i * 30.0f) & 15] = 1;": (range(16), "floating-point"),
    "((global Pair *)a)[i] = make(&i);": (ALL, "chooses the order"),
    "a[i] = next(&i);": (ALL, "chooses the order"),
    "a[i] = i++;": (ALL, "chooses the order"),
    "a[i + next(&i)] = 1;": (ALL, "chooses the order"),
    "a[next(&i) - 2 * next(&i)] = 1;": (ALL, "chooses the order"),
    "(a + i)[next(&i)] = 1;": (ALL, "chooses the order"),
    "a[add(i, next(&i))] = 1;": (ALL, "chooses the order"),
    "a[min(next(&i), i)] = 1;": (range(21), "chooses the order"),
    "i += next(&i); a[i] = 1;": (ALL, "chooses the order"),
    "i = i++; a[i] = 1;": (ALL, "chooses the order"),
    "int *p = &i; a[*p] = next(&i);": (ALL, "chooses the order"),
    "Pair p = {i, next(&i)}; a[p.low] = 1;": (ALL, "chooses the order"),
    "Pair p = {next(&p.high)}; a[p.high] = 1;": (ALL, "chooses the order"),
    "a[((int2)(next(&i), i)).y] = 1;": (ALL, "chooses the order"),
    "int2 v = 0; a[((v == 0) ? (int2)(i) : (int2)(next(&i))).x] = 1;": (ALL, "chooses the order"),
    "a[((int2)(i) && (int2)(i -= 8)).x + 1] = 1;": ([0, 1], "chooses the order"),
    "int t[2] = {0, 0}, j = 0; t[j] = next(&j); a[t[0]] = 1;": (ALL, "from memory"),
    "Pair p = {.low = i++, .low = 0}; a[i] = 1;": (range(8, 17), "may not be evaluated"),
    "__builtin_constant_p(i++); a[i] = 1;": (range(8, 17), "may not be evaluated"),
    "a[10 + ((int2)((bool)i)).x] = 1;": ([9, 11], "1 or -1"),
}
ESCAPES = {
    "*(global int *)((size_t)a + 4 * i) = 1;": "turned into a number",
    "global int *local kept; kept = a; kept[i] = 1;": "stored in memory",
    "__builtin_memset(a + i, 0, 4);": "passed to __builtin_memset",
    "global int *p = a; p[i] = hop(&p);": "chooses the order",
    "struct { union { global int *p; long q; }; } s; s.p = a; s.p[i] = 1;": "stored in memory",
    "switch (n) { case 0: if (n) { case 40: a[n] = 1; } }": "`case`",
    "typedef int V __attribute__((vector_size(16))); ((global V *)a)[n][1] = 1;": "OpenCL C's",
    "{ if (n) goto in; if (i) { in: a[i] = 1; } }": "`goto`",
}
UNSUPPORTED = {
    "again: a[i] = 1; if (++i < n) goto again;": "`goto`",
    "if (i) goto in; if (n) { in: a[i] = 1; }": "`goto`",
}


@pytest.mark.parametrize("body", WRITTEN)
def test_writes(body):
    expected = ints(WRITTEN[body])
    assert infer(body)["a"] == Footprint(EMPTY, expected, expected)


@pytest.mark.parametrize("body", READ)
def test_reads(body):
    assert infer(body)["a"] == Footprint(ints(READ[body]))


@pytest.mark.parametrize("body", UNSURE)
def test_writes_that_may_not_happen(body):
    found, (indices, words) = infer(body)["a"], UNSURE[body]
    assert found._replace(why=None) == Footprint(EMPTY, ints(indices))
    assert words in found.why if words else found.why is None


@pytest.mark.parametrize("body", ESCAPES)
def test_an_escaped_pointer_costs_only_its_own_buffer(body):
    found = infer(f"{body} b[i] = 1;")
    assert found["a"][:3] == (ints(ALL), ints(ALL), EMPTY)
    assert found["a"].why.startswith("<source>:2: ") and ESCAPES[body] in found["a"].why
    assert found["b"] == Footprint(EMPTY, ints(OWN), ints(OWN))


@pytest.mark.parametrize("body", UNSUPPORTED)
def test_what_cannot_be_followed_may_touch_anything(body):
    for found in infer(body).values():
        assert found[:3] == (ints(ALL), ints(ALL), EMPTY)
        assert UNSUPPORTED[body] in found.why


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("int end = b[i], t = 0;\nfor (int j = 0; j < end; j++)\nt += a[j];", 3),
        ("int t = 0;\nfor (int j = 0; j < b[i]; j++)\nt += a[j];", 3),
        ("int t = 0;\nfor (int j = b[i]; j < b[i + 1]; j++)\nt += a[j];", 3),
        ("int t = 0, at = b[i];\nfor (int j = 0; j < n; j++)\nif (j == at)\nt += a[j];", 4),
        ("int t = 0;\nif (b[i])\nfor (int j = 0; j < n; j++)\nt += a[j];", 3),
    ],
)
def test_a_bound_or_guard_from_data_is_named(body, line):
    found = infer(body)
    assert found["a"].why.startswith(f"<source>:{line}: ")
    assert found["b"].why is None


def test_a_guard_that_adds_no_bytes_is_not_blamed():
    found = infer("for (int j = 0; j < n; j++) if (a[j]) b[i] += a[j];")
    assert found["a"] == Footprint(ints(range(40)))


def test_padding_may_be_skipped():
    found = infer("for (int j = 0; j < 2; j++) ((global int3 *)a)[2 * i + j] = 1;")["a"]
    lanes = [index for index in range(64, 128) if index % 4 < 3]
    assert found == Footprint(EMPTY, ints(range(64, 128)), ints(lanes))


def test_a_work_item_does_not_need_what_it_wrote():
    assert infer("a[i] = 0; a[i] += 1;")["a"].reads == EMPTY
    assert infer("if (b[i]) a[i] = 0; a[i] += 1;")["a"].reads == ints(OWN)


@pytest.mark.parametrize(
    "body",
    [
        "b[i] = set(a + i) + a[i];",
        "b[i] = add(a[i], set(a + i));",
        "a[i] += set(a + i);",
        "((global float *)a)[i] = 1; b[i] = a[i];",
    ],
)
def test_it_needs_what_a_compiler_may_read_before_the_write(body):
    assert infer(body)["a"] == Footprint(ints(OWN), ints(OWN), ints(OWN))


def test_or_what_it_reads_through_another_parameter():
    array, _, n = arguments()
    assert infer("a[i] = 0; n = b[i];", (array, array, n))["a"].reads == ints(OWN)


def test_an_initializer_may_point_into_its_own_variable():
    body = "struct { int at; int *p; } s = {i, &s.at}; *s.p += 100; a[s.at] = 1;"
    assert not ints(range(108, 116)) - infer(body)["a"].writes


def test_one_array_passed_twice():
    array, _, n = arguments()
    found = infer("if (a == b) a[i] = b[i + 100];", (array, array, n))
    assert found["a"] == Footprint(ints(range(108, 116)), ints(OWN), ints(OWN))


def test_a_null_buffer():
    array, _, n = arguments()
    assert infer("a[b ? b[i] : i] = 1;", (array, None, n))["a"].overwrites == ints(OWN)


def test_a_global_offset():
    found = infer("a[i] = b[i - get_global_offset(0)];", offset=(100,))
    assert (found["a"].writes, found["b"].reads) == (ints(range(108, 116)), ints(OWN))


def test_columns():
    body = "int j = get_global_id(1); a[j * 32 + i] = b[i * 32 + j];"
    found = infer(body, size=(32, 32), block=(range(1, 2), range(4)))
    assert found["a"].overwrites == ints(each(lambda i, j: j * 32 + i, 32))
    assert found["b"].reads == ints(range(256, 512))


def test_a_large_checkerboard_keeps_to_its_columns():
    body = "int j = get_global_id(1); if ((i + j) % 2) a[j * n + i] = 1;"
    launch = arguments(2048 * 2048, 2048), (2048, 2048), (range(64, 128), range(256))
    found, columns = (
        infer(body, *launch)["a"],
        Region.box((2048, 2048), 4, [range(2048), range(512, 1024)]),
    )
    assert found.writes.nbytes >= columns.nbytes // 2
    assert not found.writes - columns


@pytest.mark.parametrize(("bits", "indices"), [(32, OWN), (64, [])])
def test_addresses_wrap_at_the_devices_width(bits, indices):
    assert infer("a[i + 0x40000000u] = 1;", address_bits=bits)["a"].writes == ints(indices)


def test_opencl_2_types_and_variables():
    body = "*(global int *)((global atomic_int *)a + i) = 1;"
    body += "static global int seen = 0; if (!seen++) b[i] = 1;"
    found = infer(body, options="-cl-std=CL2.0")
    assert found["a"].overwrites == ints(OWN)
    assert found["b"] == Footprint(EMPTY, ints(OWN))


@pytest.mark.parametrize(
    ("call", "operation", "dtype"),
    [
        ("atomic_inc(a + (b[i] & 15))", "add", "<u4"),
        ("(void)atomic_sub(a + (b[i] & 15), 2)", "add", "<u4"),
        ("int unused = atomic_min(a + (b[i] & 15), i)", "minimum", "<i4"),
        ("atomic_max((global uint *)a + (b[i] & 15), i)", "maximum", "<u4"),
        ("atomic_xor(a + (b[i] & 15), i)", "bitwise_xor", "<u4"),
    ],
)
def test_reductions(call, operation, dtype):
    found, bins = infer(f"{call};")["a"], ints(range(16))
    assert found.reductions == ((Reduction(operation, dtype), bins),)
    assert found.has_atomics and found[:3] == (bins, bins, EMPTY)
    assert not signals(f"{call};")


@pytest.mark.parametrize("other", ["b[i] = a[0];", "a[i] = 1;", "atomic_max(a, i);"])
def test_atomics_among_other_accesses_are_no_reduction(other):
    found = infer(f"atomic_inc(a); {other}")
    assert found["a"].has_atomics and not found["a"].reductions
    assert not found["b"].has_atomics
    assert found["b"].joined(found["a"]).has_atomics


def test_atomics_of_other_blocks_do_not_count():
    assert infer("if (i < 8) atomic_inc(a);")["a"] == Footprint()


@pytest.mark.parametrize(
    "body",
    [
        "b[i] = atomic_inc(a);",
        "if (atomic_dec(a)) b[i] = 1;",
        "atomic_xchg(a, i);",
        "b[i] = *(volatile global int *)a;",
    ],
)
def test_work_groups_may_signal_each_other(body):
    assert signals(body)


def test_local_atomics_are_no_signal():
    assert not signals(
        "local int t[2]; local int *p = 0; if (i) p = t; if (p) b[i] = atomic_inc(p);"
    )


@pytest.mark.parametrize(
    "body",
    [
        "uint x = i, y = 1;" + "x += (y & ~x) + 77; y += (x << 7 | x >> 25) ^ y;" * 200,
        "int t[64][64]; for (int j = 0; j < n; j++) t[j][(i + j) & 63] = t[i][j];",
        "switch (i) {"
        + "".join(f"case {k * k}: break;" for k in range(400))
        + "default: b[i] = 1; }",
        "int t = "
        + " + ".join(f"b[(i ^ {k}) % {k + 1000} * (i % {k + 7})]" for k in range(100))
        + ";",
    ],
    ids=["hash", "private table", "long switch", "scattered reads"],
)
def test_hard_code_is_quick_and_spoils_no_other_buffer(body):
    began = time.process_time()
    found = infer(f"{body} a[i] = 1;", arguments(1 << 20), (1 << 20,), (range(1 << 16),))
    assert found["a"].overwrites == Region.span(0, 4 << 19)
    assert time.process_time() - began < 10
