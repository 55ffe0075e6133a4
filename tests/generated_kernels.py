"""Random kernels, and random launches of them. They may race, and stray out of their buffers."""

from __future__ import annotations

import contextlib
import random
from typing import NamedTuple

import numpy as np
from generated_expressions import BUFFERS, DECLARATIONS, INTEGERS, Expressions, rule
from generated_orders import Orders
from pyopencl import cltypes

_PARAMETERS = ", ".join(f"global int *{each}" for each in BUFFERS) + (
    ",\n    global const int *data, int n, int m, uint u, char tiny, long wide, int2 pair,"
    " Settings settings"
)
_SETTINGS = np.dtype([("step", np.int16), ("first", np.int32)], align=True)
_LENGTH = 1024


class Kernel(Orders, Expressions):
    """`text` holds a kernel called `name`, after its helper functions."""

    def __init__(self, seed, traced=False):
        super().__init__(seed, traced)
        self.name, self._seed = f"k{seed}", seed
        self._lines, self._helpers, self._names, self._level = [], [], 0, 0
        self.variables, self._jumps = [], ["return;"]
        with self.block(f"kernel void {self.name}({_PARAMETERS})"):
            if self.chance(0.1):
                self.share()
            for _ in range(self.pick(1, 2, 3)):
                self.declare()
            self.statements(2, 3, 4)
            self.store()
        self.text = "\n".join([*self._helpers, *self._lines, ""])

    def launch(self, number):
        return _launch(random.Random(f"{self._seed} {number}"), self.dimensions)

    def emit(self, *lines):
        self._lines += ["    " * self._level + line for line in lines]

    def fresh(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    @contextlib.contextmanager
    def block(self, head, tail="}", values=(), jumps=()):
        outer = self.values, self.variables, self.pointers, self._jumps
        self.values, self.variables = [*self.values, *values], [*self.variables]
        self.pointers, self._jumps = [*self.pointers], [*self._jumps, *jumps]
        self.emit(f"{head} {{".lstrip())
        self._level += 1
        yield
        self._level -= 1
        self.values, self.variables, self.pointers, self._jumps = outer
        self.emit(tail)

    def statements(self, *counts):
        for _ in range(self.pick(*counts or (1, 1, 2, 3))):
            if self.chance((0, 0, 0.3, 0.7, 1)[min(self._level, 4)]):
                self.pick(self.store, self.store, self.load, self.assign)()
            else:
                self.make("statement")

    def variable(self):
        if not self.variables:
            self.declare()
        return self.pick(*self.variables)

    def _add(self, *variables):
        self.values += variables
        self.variables += variables

    def update(self, variable, op, value):
        if self.traced and op in ("+", "-", "*", "/", "%"):
            return f"{variable} = {self.binary(variable, op, value)}"
        return f"{variable} {op}= {value}"

    def share(self):
        """Through local memory, a work-item sees another's value."""
        slot, first = self.fresh("slot"), "!(get_local_id(0) | get_local_id(1) | get_local_id(2))"
        self.emit(f"local int {slot};", f"{slot} = 0;", "barrier(CLK_LOCAL_MEM_FENCE);")
        self.emit(f"if ({first}) {slot} = {self.value()};", "barrier(CLK_LOCAL_MEM_FENCE);")
        self.values.append(slot)

    @rule("statement", 10)
    def declare(self):
        name = self.fresh("v")
        self.emit(f"{self.pick(*INTEGERS)} {name} = {self.pick(self.value, self.global_id)()};")
        self._add(name)

    @rule("statement", 10)
    def assign(self):
        name = self.variable()
        op, value = self.pick(
            ("", self.value()),
            (self.pick("+", "+", "-"), self.count()),
            (self.pick("+", "-", "^", "&", "|"), self.value()),
            (self.pick("*", "/", "%", "<<", ">>"), self.pick("2", "3")),
        )
        step = self.pick(f"{name}++", f"--{name}")
        self.emit(f"{step if self.chance(0.2) else self.update(name, op, value)};")

    @rule("statement", 16)
    def store(self):
        place = self.make("place")
        self.emit(
            f"{place} = 1;" if self.chance(0.7) else self.pick(f"{place} += 2;", f"++{place};")
        )

    @rule("statement", 10)
    def load(self):
        name, place = self.fresh("loaded"), self.make("place")
        self.emit(f"float {name} = {place};")
        if self.chance(0.2):
            self.emit(f"{place} = 5;")

    @rule("statement", 1)
    def store_then_load(self):
        """A read of what the work-item may have written itself."""
        buffer, index = self.buffer(), self.index()
        self.emit(f"if ({self.pick('1', self.condition())}) {{ {buffer}[{index}] = 6; }}")
        self.pick(self.assign, self.declare)()
        self.emit(f"int {self.fresh('loaded')} = {buffer}[{index}];")

    @rule("statement", 3)
    def wide_access(self):
        lanes, index = self.pick(2, 3, 4, 8), self.value()
        pointer, buffer = f"(global int *){self.pointer()}", self.buffer()
        line = self.pick(
            f"vstore{lanes}((int{lanes})(1), {index}, {pointer});",
            f"int{lanes} {self.fresh('loaded')} = vload{lanes}({index}, {pointer});",
            f"((global Quad *){buffer})[{index}] = (int4)(2);",
            f"((global Quad *){buffer})[{index}].{self.pick('xz', 'yx', 's23')} = (int2)(3);",
            f"((global Bounds *){buffer})[{index}] = (Bounds){{1, 2}};",
            f"Item {self.fresh('loaded')} = ((global Item *){buffer})[{index}];",
        )
        self.emit(line)

    @rule("statement", 1)
    def macro_access(self):
        buffer, index, name = self.buffer(), self.index(), self.fresh("loaded")
        self.emit(self.pick(f"PUT({buffer}, {index});", f"int {name} = FETCH({buffer}, {index});"))

    @rule("statement", 1)
    def atomic(self):
        operation = self.pick("add", "min", "xor", "xchg")
        call = f"atomic_{operation}({self.buffer()} + {self.index()}, 2);"
        self.emit(f"{self.variable()} = {call}" if self.chance(0.3) else call)

    @rule("statement", 12)
    def branch(self):
        with self.block(f"if ({self.condition()})"):
            self.statements()
        if self.chance(0.4):
            with self.block(self.pick("else", "else", f"else if ({self.condition()})")):
                self.statements()

    @rule("statement", 8)
    def jump(self):
        with self.block(f"if ({self.condition()})"):
            self.statements(0, 0, 1)
            self.emit(self.pick(*self._jumps, *self._jumps[-2:]))

    @rule("statement", 4)
    def skip(self):
        label = self.fresh("done")
        with self.block("", f"}} {label}:;", jumps=[f"goto {label};"]):
            self.jump()
            self.statements()

    @rule("statement", 3)
    def switch(self):
        labels = self.random.sample(["case 0", "case 1", "case 2", "case -1", "default"], 3)
        subject = self.pick(self.value(), self.binary(self.signed(), "%", 3))
        with self.block(f"switch ((int){subject})", jumps=["break;"]):
            for label in labels:
                with self.block(f"{label}:", self.pick("} break;", "} break;", "}")):
                    self.statements(0, 1, 1)

    @rule("statement", 3)
    def side_effect(self):
        name, buffer = self.variable(), self.buffer()
        effect = self.pick(f"{name}++", f"--{name}", f"({self.update(name, '+', 3)})")
        other, condition = self.pick(f"{name}--", f"({buffer}[{name}] = 1)"), self.condition()
        line = self.pick(
            f"if ({condition} {self.pick('&&', '||')} {effect} > 4) {{ {buffer}[{name}] = 1; }}",
            f"{condition} {self.pick('&&', '||')} {other};",
            f"{condition} ? {effect} : {other};",
            f"{buffer}[{effect}] = 1;",
            f"{buffer}[({effect}, {name})] += 1;",
            f"{buffer}[sizeof({effect})] = 1;",
        )
        self.emit(line)

    def _body(self, head, counter, tail="}", first=(), last=()):
        with self.block(head, tail, values=[counter], jumps=["break;", "continue;"]):
            if self.chance(0.1):
                self.variables += [counter] * 3
            self.emit(*first)
            self.statements()
            self.emit(*last)

    def _range(self):
        """A counter, its declaration, the test and the step."""
        i, kind, step = self.fresh("i"), self.pick(*INTEGERS), self.pick("1", "1", "2", "3", "5")
        first = self.pick(self.count, self.count, self.value)()
        last = self.pick(self.count(), self.binary(first, "+", self.pick(3, 6, 10)))
        if self.chance(0.3):
            first, test = last, f"{i} {self.pick('>', '>', '>=')} {first}"
            step = self.pick(f"{i}--", self.update(i, "-", step))
        else:
            test = self.pick(f"{i} < {last}", f"{i} <= {last}", f"{last} > {i}")
            step = self.pick(f"{i}++", f"++{i}", self.update(i, "+", step))
        if self.chance(0.15):
            test += f" && {self.condition()}"
        return i, f"{kind} {i} = {first}", test, step

    @rule("statement", 10)
    def counted_loop(self):
        i, declaration, test, step = self._range()
        if self.chance(0.2):
            step += f", {self.update(self.variable(), '+', self.count())}"
        if outlives := self.chance(0.25):
            self.emit(f"{declaration};")
            self._add(i)
        self._body(f"for ({'' if outlives else declaration}; {test}; {step})", i)

    @rule("statement", 4)
    def while_loop(self):
        i, declaration, test, step = self._range()
        self.emit(f"{declaration};")
        head, tail, first = self.pick(
            (f"{self.pick('while ', 'AS_LONG_AS')}({test})", "}", []),
            ("do", f"}} while ({test});", []),
            (self.pick("for (;;)", "while (true)"), "}", [f"if (!({test})) break;"]),
        )
        steps = [f"{step};"]
        self._body(head, i, tail, *self.pick((first, steps), (first + steps, [])))
        self._add(i)

    @rule("statement", 3)
    def grid_stride_loop(self):
        i, axis, limit = self.fresh("i"), self.axis(), self.pick("70", "101u", self.argument())
        start = f"{self.pick(*INTEGERS)} {i} = get_global_id({axis})"
        self._body(f"for ({start}; {i} < {limit}; {i} += get_global_size({axis}))", i)

    @rule("statement", 3)
    def odd_loop(self):
        i, count = self.fresh("i"), self.count()
        head = self.pick(
            f"for (uint {i} = {count} & 15; {i}-- > 0;)",
            f"for (uint {i} = {count} & 15; {i} < 20; {i}--)",
            f"for (uchar {i} = 250; {i} != ({count} & 7); {i}++)",
            f"for (char {i} = 120 + ({count} & 3); {i} > 0; {i} += 3)",
            f"for (int {i} = 0; {i} != 2 * ({count} & 7); {i} += 2)",
            f"for (int {i} = 1; {i} < (char){count}; {i} *= 2)",
            f"for (uint {i} = {count}; {i}; {i} >>= 1)",
            f"for (int {i} = 0; {i} * {i} < (char){count}; {i}++)",
            f"for (int {i} = 0; ++{i} < 9; {i} += {count} & 3)",
            f"REPEAT({i}, (char){count})",
        )
        self._body(head, i)

    @rule("statement", 4)
    def declare_pointer(self):
        name = self.fresh("p")
        self.emit(f"global int *{name} = {self.pointer()} + {self.index()};")
        self.pointers.append(name)

    @rule("statement", 5)
    def move_pointer(self):
        if not self.pointers:
            self.declare_pointer()
        name, buffer = self.pick(*self.pointers), self.buffer()
        line = self.pick(
            f"{name} {self.pick('+=', '-=')} {self.count()};",
            f"*{name}{self.pick('++', '--')} = 1;",
            f"(++{name})[1] = 1;",
            f"{name} = {self.pointer()};",
            f"{buffer} += {self.count()};",
            f"{buffer}[({name} + {self.count()}) - {name}] = 1;",
            f"{{ global int *spare = {name}; {name} = {buffer}; {buffer} = spare; }}",
        )
        self.emit(line)

    @rule("statement", 2)
    def pointer_loop(self):
        name, end = self.fresh("p"), self.fresh("p")
        self.emit(f"global int *{name} = {self.buffer()} + (short){self.index()};")
        self.emit(f"global int *{end} = {name} + (char){self.count()};")
        test, step = self.pick(("<", "++"), ("!=", "++"), ("<=", " += 3"))
        with self.block(
            f"for (; {name} {test} {end}; {name}{step})", jumps=["break;", "continue;"]
        ):
            self.statements(0, 1)
            self.emit(f"*{name} = 1;")
        self.pointers.append(name)

    @rule("statement", 1)
    def hidden_pointer(self):
        name, first, second = self.fresh("hidden"), self.pointer(), self.buffer()
        declaration, pointer = self.pick(
            (f"global int *{name}[2] = {{{first}, {second}}}", f"{name}[{self.value()} & 1]"),
            (f"View {name} = {{{first}, 3}}", f"{name}.base + {name}.pitch"),
            (f"global int **{name} = &{second}; *{name} += 2", self.pick(f"*{name}", second)),
        )
        self.emit(f"{declaration};", f"({pointer})[{self.index()}] = 1;")

    @rule("statement", 3)
    def aggregate(self):
        name, a, b = self.fresh("w"), f"(int){self.value()}", f"(int){self.value()}"
        declaration, *parts = self.pick(
            (f"int {name}[4] = {{{a}, {b}}}", "[0]", "[1]", "[3]", f"[{self.global_id()} & 3]"),
            (f"Bounds {name} = {{{a}, {b}}}", ".low", ".high"),
            (f"Bounds {name} = {{.high = {a}}}", ".low", ".high"),
            (f"int2 {name} = (int2)({a}, {b})", ".x", ".y", ".s0"),
            (f"Pun {name} = {{{a}}}", ".whole", ".parts[0]"),
        )
        self.emit(f"{declaration};")
        self._add(*(name + part for part in parts))

    @rule("statement", 2)
    def address_taken(self):
        name, alias = self.fresh("v"), self.fresh("q")
        self.emit(f"int {name} = {self.value()};", f"int *{alias} = &{name};")
        self._add(name, f"{alias}[0]")
        if self.chance(0.3):
            self.emit(f"int {name}b = 1;", f"if ({self.condition()}) {alias} = &{name}b;")
            self._add(f"{name}b")
        self.emit(f"*{alias} = {self.value()};")

    @rule("statement", 4)
    def call(self):
        if not self.in_kernel:
            return self.store()
        name, result = self.fresh(f"{self.name}_helper"), self.fresh("v")
        self._define(name)
        self.emit(f"int {result} = 2;")
        for _ in range(self.pick(1, 1, 2)):
            call = f"{name}({self.pointer()}, {self.value()}, {self.value()}, &{result})"
            self.emit(self.pick(f"{call};", f"{self.variable()} = {call};"))
        return self._add(result)

    def _define(self, name):
        state = "_lines", "_level", "_jumps", "values", "variables", "pointers", "buffers"
        outer = {each: getattr(self, each) for each in state}
        self._lines, self._level, self.pointers, self.buffers = [], 0, [], ["p"]
        self.values, self.variables, self.in_kernel = ["x", "y"], ["x", "y", "out[0]"], False
        self._jumps = [f"return {self.value()};"]
        returns, x, y = (self.pick(*INTEGERS) for _ in range(3))
        with self.block(f"{returns} {name}(global int *p, {x} x, {y} y, int *out)"):
            self.statements(1, 2)
            self.emit(f"return {self.value()};")
        self._helpers += self._lines
        vars(self).update(outer, in_kernel=True)


def program(kernels):
    return "\n".join([DECLARATIONS, *(kernel.text for kernel in kernels)])


class Launch(NamedTuple):
    size: tuple[int, ...]
    local: tuple[int, ...]
    offset: tuple[int, ...]
    arguments: tuple
    blocks: list[tuple[range, ...]]  # the whole range, one work-group, and a piece of a split


def _launch(chooser, dimensions):
    def pick(*choices):
        return chooser.choice(choices)

    most = (8, 4, 3)[dimensions - 1]
    local = tuple(chooser.randint(1, most) for _ in range(dimensions))
    groups = [chooser.randint(1 + (dimensions < 3), most) for _ in local]
    offsets = pick((0,), (0,), (0, 1, 3, 8), (0, 5, 120, 250, 2**31 - 4, 2**32 - 4))
    whole = tuple(map(range, groups))
    axis = chooser.randrange(dimensions)
    start, stop = sorted(chooser.sample(range(groups[axis] + 1), 2))
    piece = (*whole[:axis], range(start, stop), *whole[axis + 1 :])
    one = tuple(range(at, at + 1) for at in map(chooser.randrange, groups))
    data = np.array([chooser.randint(-2, 20) for _ in range(64)], np.int32)
    arguments = (
        *(np.resize(data, _LENGTH) for _ in BUFFERS),
        data,
        np.int32(chooser.randint(1, 30)),
        np.int32(pick(-7, -2, -1, 0, 1, 2, 3, 4, 6)),
        np.uint32(pick(1, 2, 5, 16, 2**31, 2**32 - 3)),
        np.int8(pick(-128, -3, 2, 7, 127)),
        np.int64(pick(-5, 3, 10, 2**32 + 2)),
        np.array([pick(2, 9), pick(-4, 1, 5)], np.int32).view(cltypes.int2)[0],
        np.array([(pick(-2, 1, 3), pick(0, 4, 11))], _SETTINGS)[0],
    )
    size = tuple(count * each for count, each in zip(groups, local))
    return Launch(size, local, tuple(pick(*offsets) for _ in size), arguments, [whole, one, piece])
