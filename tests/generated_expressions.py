"""Random integer expressions of OpenCL C, and random places in buffers, as text."""

from __future__ import annotations

import random

INTEGERS = ["int"] * 8 + ["uint"] * 4 + ["size_t"] * 2
INTEGERS += ["long", "ulong", "short", "ushort", "char", "uchar"]
BUFFERS = ["b0", "b1", "b2", "b3", "b4", "b5"]  # of int
_EDGES = ["127", "128", "255", "256", "32767", "65535", "65536", "0x7fffffff", "0x80000000"]
_EDGES += ["0xfffffffcu", "0xffffffffu", "0x100000001L", "(-128)", "(-0x7fffffff)"]
_EDGES += ["INT_MAX", "UCHAR_MAX", "CHAR_MIN", "UINT_MAX", "CHAR_BIT", "'a'"]
_SCALARS = ["n", "n", "n", "m", "m", "u", "tiny", "wide"]
_SCALARS += ["pair.x", "pair.y", "settings.step", "settings.first"]
_SHAPES = ["global_size", "local_size", "num_groups", "global_offset"]
_BINARY_BUILTINS = ["add_sat", "sub_sat", "hadd", "rhadd", "abs_diff", "mul_hi", "rotate"]

DECLARATIONS = """
#define INDEX(row, column, pitch) ((row) * (pitch) + (column))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(a, unit) (((a) + (unit) - 1) / (unit) * (unit))
#define APPLY(a, op, b) ((a) op (b))
#define LOOSE(a, b) a - b
#define FETCH(p, i) (p)[i]
#define PUT(p, i) (p)[i] = 1
#define AS_LONG_AS(test) for (; test;)
#define REPEAT(i, count) for (int i = 0; i < (count); ++i)
#define ACROSS(v, lane) ((v).lane ^ (v).y)
enum { FIRST = -2, SECOND, SEVENTH = 7 };
typedef int4 __attribute__((aligned(4))) Quad;
typedef struct { char tag; int key; short tail[4]; long big; } Item;
typedef struct { short step; int first; } Settings;
typedef struct { int low, high; } Bounds;
typedef struct { global int *base; int pitch; } View;
typedef union { int whole; uchar parts[4]; } Pun;
constant int STEPS[4] = {3, -1, 0, 8};
constant int MARGIN = 5;
int bump(int *counter) { *counter += 3; return *counter - 1; }
int hop(global int **cursor) { *cursor += 2; return 1; }
int mark(global int *marked, int at) { marked[at] = 1; return 2; }
int weigh(int first, int second) { return first + 2 * second; }
"""


def rule(kind, weight):
    """Marks a method as one way to make a `kind`."""

    def mark(method):
        method.rule = kind, weight
        return method

    return mark


class Expressions:
    """The same seed gives the same code, but with `traced`, arithmetic uses tracing.cl's macros.

    Each seed favours a few rules and drops others, so that rare features meet each other, and so
    that one which defeats the analysis does not hide all the rest. No expression has side effects.
    """

    def __init__(self, seed, traced):
        self.random, self.traced = random.Random(seed), traced
        self.dimensions = self.pick(1, 1, 1, 2, 2, 3)
        self.values, self.pointers, self.buffers = [], [], BUFFERS
        self.in_kernel = True
        self._turn, self._depth, self._rules = 0, 0, {}
        for name in dir(type(self)):
            if marked := getattr(getattr(self, name), "rule", None):
                kind, weight = marked
                weight *= 1 if weight >= 10 else self.pick(0, 0, 1, 4)
                self._rules.setdefault(kind, {})[getattr(self, name)] = weight

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def make(self, kind):
        rules = self._rules[kind]
        return self.random.choices(list(rules), list(rules.values()))[0]()

    def _nested(self, kind, simplest):
        if self.chance((0.15, 0.5, 0.8, 1)[self._depth]):
            return simplest()
        self._depth += 1
        text = self.make(kind)
        self._depth -= 1
        return text

    def value(self):
        return self._nested("value", self.leaf)

    def condition(self):
        return self._nested("condition", lambda: self._compare(self.leaf(), self.leaf()))

    def leaf(self):
        if self.values and self.chance(0.55):
            return self.pick(*self.values, *self.values[-2:] * 2)
        return self.make("leaf")

    def count(self):
        """A value that is seldom far from zero."""
        if self.chance(0.25):
            return f"({self.value()} & 7)"
        return self.pick(self.number, self.number, self.argument, self.local_id, self.leaf)()

    def binary(self, a, op, b):
        if self.traced and op in ("+", "-", "*", "/", "%"):
            return f"{'DIVIDING' if op in '/%' else 'WRAPPING'}({a}, {op}, {b})"
        return f"({a} {op} {b})"

    def axis(self):
        return self.random.randrange(self.dimensions) if self.chance(0.97) else 2

    @rule("leaf", 20)
    def global_id(self):
        return f"{self.pick('', '(int)', '(int)', '(uint)')}get_global_id({self.axis()})"

    @rule("leaf", 5)
    def local_id(self):
        return f"{self.pick('', '(int)')}get_{self.pick('local', 'group')}_id({self.axis()})"

    @rule("leaf", 3)
    def shape(self):
        call = self.pick("get_work_dim()", *(f"get_{each}({self.axis()})" for each in _SHAPES))
        return self.pick("", "(int)") + call

    @rule("leaf", 12)
    def number(self):
        return self.pick("0", "1", "1", "2", "3", "4", "5", "8", "13", "2u", "3L", "(-1)", "(-3)")

    @rule("leaf", 10)
    def argument(self):
        return self.pick(*_SCALARS) if self.in_kernel else self.pick("x", "y")

    @rule("leaf", 1)
    def edge(self):
        return self.pick(*_EDGES)

    @rule("leaf", 1)
    def named(self):
        return self.pick("SECOND", "SEVENTH", "MARGIN", "STEPS[1]", "sizeof(Item)", "sizeof(int3)")

    @rule("value", 20)
    def sum(self):
        return self.binary(self.value(), self.pick("+", "+", "-"), self.value())

    @rule("value", 10)
    def scaled(self):
        return self.binary(self.value(), "*", self.pick(self.number, self.argument)())

    @rule("value", 2)
    def product(self):
        return self.binary(self.value(), "*", self.value())

    @rule("value", 6)
    def quotient(self):
        by = self.pick("2", "3", "4", "7", "16", "4u", "(-2)", "(-5)", self.argument())
        by = f"({self.value()} | 1)" if self.chance(0.15) else by
        return self.binary(self.signed(), self.pick("/", "%"), by)

    @rule("value", 3)
    def shift(self):
        by = self.pick("1", "2", "3", "1", "2", "28", "31", "33", "(-31)", self.count())
        return f"({self.signed()} {self.pick('<<', '>>', '>>')} {by})"

    @rule("value", 4)
    def mask(self):
        bits = self.pick("1", "3", "7", "0x15", "0xff", "~3", "~1u", "(-8)", "12", self.value())
        return f"({self.signed()} {self.pick('&', '&', '|', '^')} {bits})"

    def signed(self):
        """A value that is often negative."""
        value = self.value()
        return self.binary(f"(int){value}", "-", self.pick(3, 10)) if self.chance(0.4) else value

    @rule("value", 2)
    def unary(self):
        value, op = self.value(), self.pick("-", "-", "~", "!", "+")
        return self.binary(0, op, value) if self.traced and op == "-" else f"({op}{value})"

    @rule("value", 4)
    def cast(self):
        value = self.value()
        if self.chance(0.5):  # near where some type wraps
            value = self.binary(value, self.pick("+", "-"), self.pick(5, 120, 250, *_EDGES))
        to = self.pick("bool", "char", "uchar", "char", "uchar", *INTEGERS[6:])
        if to not in ("bool", "size_t") and self.chance(0.25):
            return f"convert_{to}{self.pick('', '_sat')}(+{value})"
        return f"as_int((uint){value})" if self.chance(0.1) else f"(({to}){value})"

    def _alike(self, count):
        to = self.pick(*INTEGERS)
        return [f"({to}){self.signed()}" for _ in range(count)]

    @rule("value", 5)
    def extreme(self):
        a, b, c = self._alike(3)
        to, low = self.pick("int", "uint", "long"), self.pick(0, 0, 1, 6)
        return self.pick(
            f"min({a}, {b})",
            f"max({a}, {b})",
            f"clamp({a}, min({b}, {c}), max({b}, {c}))",
            f"clamp(({to}){a}, ({to}){low}, ({to}){low + self.pick(0, 7, 20)})",
        )

    @rule("value", 1)
    def builtin(self):
        a, b, c = self._alike(3)
        return self.pick(
            f"abs({a})",
            f"{self.pick('popcount', 'clz')}({a})",
            f"{self.pick(*_BINARY_BUILTINS)}({a}, {b})",
            f"{self.pick('select', 'select', 'bitselect')}({a}, {b}, {c})",
            f"mul24((int)(short){a}, {self.pick(3, -2, 17)})",
            f"mad24((uint)(ushort){a}, 5u, (uint){b})",
        )

    @rule("value", 3)
    def choice(self):
        return f"({self.condition()} ? {self.value()} : {self.value()})"

    @rule("value", 1)
    def truth(self):
        return self.condition()

    @rule("value", 2)
    def macro(self):
        a, b = f"(short){self.value()}", f"(char){self.leaf()}"  # so nothing overflows
        return self.pick(
            f"INDEX({a}, {b}, 9)",
            f"LEAST({a}, {b})",
            f"ROUND_UP({a}, 4)",
            f"APPLY({a}, {self.pick('+', '-', '&', '<', '>>')}, {b})",
            f"(2 * LOOSE({a}, {b}))",
        )

    @rule("value", 1)
    def real(self):
        real = f"(short){self.value()} * {self.pick('0.5f', '0.6f', '-1.7f', '(1.0f / 3)')}"
        real += self.pick("", "", " + 0.5f", " - 2.25f")
        return f"(int){self.pick('', '', 'floor', 'ceil', 'round', 'convert_int_rte')}({real})"

    @rule("value", 1)
    def vector(self):
        a, b = (f"(int2)((short){self.leaf()}, (short){self.leaf()})" for _ in range(2))
        op = self.pick("+", "-", "*", "<", "==", "&&", ">>")
        made = f"{a} {op} {b}", f"min({a}, {b})", f"({a}).yx", f"!{a}", f"{a} ? {b} : (int2)(9)"
        made += (f"select({a}, (int2)(7), {b})", f"(int4)({a}, {b}).{self.pick('odd', 'hi')}")
        vector = self.pick(*made, f"(int2)((bool){self.leaf()})")
        lane = self.pick("x", "y", "s1", "lo")
        return self.pick(f"({vector}).{lane}", f"ACROSS({vector}, {lane})")

    @rule("value", 2)
    def loaded(self):
        source = self.pick("data", "data", *self.buffers[:1]) if self.in_kernel else "p"
        return self.pick(f"{source}[{self.value()} & 63]", f"STEPS[{self.value()} & 3]")

    def _compare(self, a, b):
        return f"({a} {self.pick('<', '<', '<=', '>', '>=', '==', '!=')} {b})"

    @rule("condition", 12)
    def comparison(self):
        return self._compare(self.value(), self.value())

    @rule("condition", 10)
    def guard(self):
        return self._compare(self.value(), self.pick("4", "9", "12u", self.argument()))

    @rule("condition", 6)
    def logic(self):
        return (
            f"({self.condition()} {self.pick('&&', '&&', '||', '||', '&', '^')} {self.condition()})"
        )

    @rule("condition", 2)
    def negation(self):
        return f"(!{self.condition()})"

    @rule("condition", 2)
    def nonzero(self):
        return self.pick(self.value(), f"({self.value()} & 1)")

    @rule("condition", 1)
    def lanes(self):
        lanes = f"(int2)((int){self.value()}, (int){self.leaf()})"
        return f"{self.pick('any', 'all')}({lanes}{self.pick(' < 6', ' >= (int2)(2, 5)', '')})"

    def index(self):
        """Negative values are mostly moved into the buffer, where they can be seen."""
        value = self.value()
        if self.chance(0.4):
            value = self.binary(value, "+", self.binary(self.leaf(), "*", self.pick(1, 1, 4, 16)))
        return self.binary(value, "+", self.pick(40, 200)) if self.chance(0.6) else value

    def buffer(self):
        """They take turns, since an access with a wide footprint hides others in its buffer."""
        self._turn += self.chance(0.9)
        return self.buffers[self._turn % len(self.buffers)]

    def pointer(self):
        if self.pointers and self.chance(0.5):
            return self.pick(*self.pointers)
        return self.make("pointer")

    @rule("pointer", 30)
    def start(self):
        return self.buffer()

    @rule("pointer", 6)
    def moved(self):
        buffer, index = self.buffer(), self.index()
        return self.pick(f"({buffer} + {index})", f"(&{buffer}[{index}])", f"({index} + {buffer})")

    @rule("pointer", 2)
    def moved_back(self):
        return f"({self.buffer()} + 300 - {self.value()})"

    @rule("pointer", 2)
    def either(self):
        return f"({self.condition()} ? {self.buffer()} : {self.buffer()} + {self.count()})"

    @rule("pointer", 1)
    def recast(self):
        through = self.pick("(global char *)", "(global char *)", "(size_t)")
        return f"((global int *)({through}{self.buffer()} + 4 * (long){self.count()}))"

    @rule("place", 30)
    def element(self):
        return f"{self.pointer()}[{self.index()}]"

    @rule("place", 4)
    def pointed_at(self):
        return self.pick(f"*{self.pointer()}", f"*({self.pointer()} + {self.index()})")

    @rule("place", 3)
    def other_type(self):
        to = self.pick("uchar", "short", "uint", "float")
        return f"((global {to} *){self.pointer()})[{self.index()}]"

    @rule("place", 2)
    def field(self):
        items, index = f"((global Item *){self.buffer()})", self.value()
        field = self.pick("tag", "key", "big", "tail[2]", f"tail[{self.value()} & 3]")
        return self.pick(f"{items}[{index}].{field}", f"({items} + {index})->{field}")

    @rule("place", 2)
    def component(self):
        return f"((global Quad *){self.buffer()})[{self.value()}].{self.pick('x', 'z', 's3')}"

    @rule("place", 1)
    def row(self):
        return f"((global int (*)[12]){self.buffer()})[{self.value()}][{self.value()} & 7]"
