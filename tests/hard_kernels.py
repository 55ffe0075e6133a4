"""Kernels that would keep an unbounded analysis busy for long, or overflow Python's stack.

Each writes `a[i]` or nothing in `a`, does as it likes with `b`, and ends with `c[i] = 1`.
"""


def _lines(template, count, first=2):
    return "".join(template.replace("K", str(k)) + "\n" for k in range(first, first + count))


def _nested(template, count, innermost):
    return _lines(template, count) + innermost + "}" * count


def _doubling(leaf, depth):
    head = "int f{}(global int *p, int x)"
    calls = (f"{head.format(k + 1)} {{ return f{k}(p, f{k}(p, x) + 1); }}\n" for k in range(depth))
    return f"{head.format(0)} {{ {leaf} }}\n" + "".join(calls)


_ROUND = "x += (y & ~x) + K; y += (x << 7 | x >> 25) ^ y;"
_HELPERS = {
    "doubling calls": _doubling("return x * 3 % 1001;", 14),
    "doubling calls that write": _doubling("p[x & 255] = 1; return x % 1001;", 14),
    "deep calls": "int f0(int x) { return x; }\n"
    + "".join(f"int f{k + 1}(int x) {{ return f{k}(x) + 1; }}\n" for k in range(300)),
    "nested side effects": "int next(int *p) { return ++*p; }",
}
SHAPES = {
    "nested guards": _nested("if (i % K != 1) {", 200, "a[i] = 1;"),
    "nested guards with writes": _nested("if (i % K != 1) { a[i] = K;", 200, ""),
    "early exits": "do {" + _lines("if (i % K == 1) break;", 500) + "a[i] = 1; } while (0);",
    "guards in a row": _lines("if (i % K != 1) a[i] += K;", 1000),
    "long and": f"if ({_lines('i % K != 1 &&', 1000)} n) a[i] = 1;",
    "long or": f"if ({_lines('i == K * K ||', 1000)} !n) a[i] = 1;",
    "long sum": f"a[i] = {_lines('b[(i + K) % 700] +', 1500)} 1;",
    "long else if": _lines("if (i % 701 == K) a[i] = K; else", 600) + "a[i] = 0;",
    "long choice": f"a[i] = b[{_lines('i % 701 == K ? K :', 400)} 0];",
    "huge switch": "switch (i) {" + _lines("case K: a[i] = b[K % 700]; break;", 2000) + "}",
    "falling switch": "switch (i % 997) {" + _lines("case K: a[i] += K;", 900) + "}",
    "nested loops": "int t = 0;"
    + _nested("for (int jK = 0; jK < n / 39; jK++) {", 30, "t += b[i];")
    + "a[i] = t;",
    "unrolled loops": "uint x = i;"
    + _nested("for (int jK = 1; jK < n; jK *= 3) {", 7, "x = x * 5 + 1; a[i] += b[x % 700];"),
    "doubling calls": "a[i] = f14(0, i);",
    "doubling calls that write": "a[i] = f14(b, i);",
    "deep calls": "a[i] = f300(i);",
    "many accesses": _lines("a[i] += b[(i * K + K) % 700];", 1500),
    "many scattered reads": _lines("a[i] += b[(i ^ K) % 691 * (i % K) % 700];", 200),
    "many variables": _lines("int vK = i + K; if (b[i] > K) vK++;", 1000) + "a[i] = v2;",
    "hash": "uint x = i, y = 1;" + _lines(_ROUND, 1000) + "a[i] = b[x % 700];",
    "private table": "int t[64] = {0};"
    + _lines("t[(i + K) & 63] = t[(i * K) & 63] + 1;", 100)
    + "a[i] = b[t[5] & 255];",
    "nested extremes": "int x = i;"
    + _lines("x = max(min(x, i % K + 300), i / K % 700); a[i] += b[x];", 300),
    "nested side effects": f"int x = 0; a[i] = {_lines('x + (next(&x) * ', 40)} 1 {')' * 40};",
}


def source(name):
    head = "kernel void k(global int *a, global int *b, global int *c, int n)"
    body = f"int i = get_global_id(0);\n{SHAPES[name]}\nc[i] = 1;"
    return f"{_HELPERS.get(name, '')}\n{head} {{\n{body}\n}}"
