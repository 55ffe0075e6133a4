"""Follows OpenCL C's built-in functions: those that give indices, and those that touch memory."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from ...plan.ndrange import NDRange
from ...plan.tasks import Reduction
from ..frontend.syntax import CAST, LOCAL, AstNode, Type
from ..solve import terms
from ..solve.accesses import READ, UPDATE, WRITE
from ..solve.logic import both, either, equal, nonzero, truth
from ..solve.terms import ZERO, Sum, divide, maximum, minimum, modulo, number, select, wrapped
from . import reals
from .arithmetic import Arithmetic
from .images import ImageFunctions
from .machine import Machine
from .reals import Real
from .storage import Storage
from .unknowns import FROM_REAL
from .values import Pointer, Value, VariableRef, fitted

_VECTOR_ACCESS = re.compile(r"v(load|store)(a?)(_half)?(\d*)(_rt[enpz])?")
_CONVERSION = re.compile(r"convert_[a-z]+\d*(_sat)?(?:_rt([enpz]))?")
_ATOMIC = re.compile(r"atom(?:ic)?_(\w+)")
_REDUCTIONS = {
    **dict.fromkeys(["add", "sub", "inc", "dec"], "add"),
    **{"min": "minimum", "max": "maximum"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_WITH_SECOND_RESULT = "fract", "frexp", "lgamma_r", "modf", "remquo", "sincos"
_ROUNDINGS = "floor", "trunc", "ceil", "round", "rint"
_ORDERINGS: dict[str, Callable[..., Sum]] = {
    "min": minimum,
    "fmin": minimum,
    "max": maximum,
    "fmax": maximum,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Sum]] = {
    "abs": lambda x: maximum(x, -x),
    "abs_diff": lambda a, b: maximum(a - b, b - a),
    "hadd": lambda a, b: divide(a + b, number(2)),
    "rhadd": lambda a, b: divide(a + b + 1, number(2)),
    "add_sat": lambda a, b: a + b,
    "sub_sat": lambda a, b: a - b,
    "mad_sat": lambda a, b, c: a * b + c,
    "__builtin_expect": lambda x, _: x,
    **_ORDERINGS,
}


class Library:
    def __init__(self, machine: Machine, storage: Storage, arithmetic: Arithmetic) -> None:
        self._machine, self._storage, self._arithmetic = machine, storage, arithmetic
        self._unknowns, self._effects = machine.unknowns, machine.effects
        self._images = ImageFunctions(machine, storage, arithmetic)

    def built_in(
        self, name: str, node: AstNode, operands: list[AstNode], values: list[Value]
    ) -> Value:
        """Calls a built-in function. `values` are those of the operands."""
        if operands and operands[0].type.is_image:
            return self._images.call(name, node, operands, values)
        if any(each.type.pointee for each in operands):
            return self._with_pointers(name, node, operands, values)
        if name.startswith("get_") and (answer := self._work_item(name, values)):
            return answer
        if name in ("any", "all"):
            signs = [~each for each in self._arithmetic.lanes_of(values[0], operands[0].type, node)]
            start, combine = (terms.FALSE, either) if name == "any" else (terms.TRUE, both)
            return truth(functools.reduce(combine, signs, start))
        for each in values:
            self._machine.escape(each, node, f"a pointer is passed to {name}")
        is_lanewise = all(each.type.count in (0, node.type.count) for each in operands)
        if not (is_lanewise and operands):
            return self._unknowns.any(node.type, node, f"{name} is not followed")

        def operate(result: Type, *pairs: Value) -> Value:
            value = self._scalar_function(name, result, pairs[::2], pairs[1::2], node)
            return self._unknowns.simple(value, result, node, f"{name} is not followed")

        typed = zip(values, (each.type for each in operands))
        return self._arithmetic.by_lane(operate, node.type, node, *typed)

    def _work_item(self, name: str, values: list[Value]) -> Sum | None:
        """Answers `get_global_id` and its kin, reading only what it needs of the range."""
        inputs, axes = self._machine.inputs, range(len(self._machine.inputs.whole.size))
        size, local, offset = (functools.partial(inputs.extent, part) for part in NDRange._fields)
        answers: dict[str, Callable[[int], Sum]] = {
            "get_global_id": lambda axis: inputs.global_id(axis) + offset(axis),
            "get_local_id": lambda axis: modulo(inputs.global_id(axis), local(axis)),
            "get_group_id": lambda axis: divide(inputs.global_id(axis), local(axis)),
            "get_global_offset": offset,
            "get_global_size": size,
            "get_num_groups": lambda axis: divide(size(axis), local(axis)),
            "get_local_size": local,
            "get_enqueued_local_size": local,
        }
        if name == "get_work_dim":
            return number(len(axes))
        if name in ("get_global_linear_id", "get_local_linear_id"):
            is_global, total = "global" in name, ZERO
            part, length = (
                (inputs.global_id, size) if is_global else (answers["get_local_id"], local)
            )
            for axis in reversed(axes):
                total = total * length(axis) + part(axis)
            return total
        if name not in answers or values[0].high > 2:  # drivers differ there, despite the standard
            return None
        answer = terms.ONE if name.endswith(("size", "groups")) else ZERO
        for axis in axes:
            if (is_meant := equal(values[0], number(axis))).high >= 0:
                answer = select(is_meant, answers[name](axis), answer)
        return answer

    def _scalar_function(
        self,
        name: str,
        result: Type,
        values: tuple[Value, ...],
        kinds: tuple[Type, ...],
        node: AstNode,
    ) -> Value:
        low, high = result.bounds
        if conversion := _CONVERSION.fullmatch(name):
            value = values[0]
            if not result.is_integer or not (type(value) is Real or (conversion[1] and value)):
                return self._arithmetic.scalar(value, result, node)
            if type(value) is Real:
                mode = {None: "trunc", "z": "trunc", "n": "floor"}.get(conversion[2], "either")
                value = self._arithmetic.rounded(value, mode, node)
            is_safe = conversion[1] or low <= value.low <= value.high <= high
            return minimum(maximum(value, number(low)), number(high)) if is_safe else None
        if name == "select" and type(mask := values[2]) is Sum:
            half = 1 << 8 * kinds[2].size - 1
            is_vector = node.type.kind == "vector"
            test = ~wrapped(mask, -half, half - 1) if is_vector else nonzero(mask)
            return self._machine.chosen(test, values[1], values[0], node)
        if all(type(each) is Real for each in values):
            return self._real_function(name, values, node)
        if not all(type(each) is Sum for each in values) or not result.is_integer:
            return None
        if name in ("mul24", "mad24"):
            least, most = (-1 << 23, (1 << 23) - 1) if result.is_signed else (0, (1 << 24) - 1)
            a, b, *addend = values
            # Outside 24 bits the product is the driver's own choice.
            fits = both(both(a - least, -a + most), both(b - least, -b + most))
            value = fitted(sum(addend, a * b), result)
            if fits.low >= 0:
                return value
            return select(
                fits, value, self._unknowns.any(result, node, f"{name} may exceed 24 bits")
            )
        if name == "clamp" and (order := values[2] - values[1]).low < 0:
            anything = self._unknowns.any(result, node, "clamp's limits may be the wrong way round")
            return select(order, _ORDERINGS[name](*values), anything)
        if name in _INTEGER_FUNCTIONS:
            return minimum(maximum(_INTEGER_FUNCTIONS[name](*values), number(low)), number(high))
        if name in ("clz", "ctz", "popcount"):
            if not values[0].terms:
                bits = format(values[0].constant % (1 << 8 * result.size), f"0{8 * result.size}b")
                counts = {"clz": bits.lstrip("0"), "ctz": bits.rstrip("0")}
                return number(len(bits) - len(counts.get(name, bits.replace("1", ""))))
            return self._unknowns.fresh(0, 8 * result.size, f"{node.place}: {name} is not followed")
        return None

    def _real_function(self, name: str, values: tuple[Real, ...], node: AstNode) -> Value:
        if name in _ROUNDINGS:
            return reals.of_integer(self._arithmetic.rounded(values[0], name, node))
        if name in _ORDERINGS:
            scaled = _ORDERINGS[name](*(each.scaled for each in values))
            return Real(scaled, max(each.error for each in values))
        if name in ("mad", "fma") and (product := reals.operate("*", *values[:2])):
            return reals.operate("+", product, values[2])
        return self._unknowns.any(node.type.element or node.type, node, FROM_REAL)

    def _with_pointers(
        self, name: str, node: AstNode, operands: list[AstNode], values: list[Value]
    ) -> Value:
        def pointee(index: int) -> Type:
            """Finds the type that an operand points to, before a conversion adds `volatile`."""
            operand = operands[index]
            while operand.kind == CAST and operand.operands[-1].type.pointee:
                operand = operand.operands[-1]
            kind: Type = operand.type.pointee
            return kind

        for each in values:
            if type(each) is not Pointer:
                self._machine.escape(each, node, f"a pointer is passed to {name}")
        pointers = [None if type(each) is VariableRef else each for each in values]
        if access := _VECTOR_ACCESS.fullmatch(name):
            size, count = operands[-1].type.pointee.size, int(access[4] or 1)
            stride = 4 if access[2] and count == 3 else count
            start = self._storage.moved(pointers[-1], values[-2], stride * size, node)
            use = READ if access[1] == "load" else WRITE
            self._storage.touch(start, use, count * size, node, kind=pointee(-1))
            if stride > count:
                self._storage.touch(
                    start, use, stride * size, node, self._unknowns.maybe(node, name), kind=None
                )
            if use == READ and node.type.count and not access[3]:
                return self._storage.load_vector(start, node.type, node)
        elif "atom" in name or name.startswith("__sync"):
            self._atomic(name, node, operands, pointers)
        elif name in ("async_work_group_copy", "async_work_group_strided_copy"):
            count, kind = values[2], operands[0].type.pointee
            index = self._unknowns.fresh(0, max(count.high - 1, 0), None)
            gap = values[3] if "strided" in name else terms.ONE
            for position, use in enumerate((WRITE, READ)):
                element = self._storage.moved(pointers[position], index * gap, kind.size, node)
                padded, exists = use == WRITE and kind.solid_bytes < kind.size, ~index + count
                self._storage.touch(
                    element,
                    use,
                    kind.size,
                    node,
                    exists,
                    kind=pointee(position),
                    has_padding=padded,
                )
        elif name in _WITH_SECOND_RESULT:
            self._storage.store(pointers[-1], None, operands[-1].type.pointee, node)
        elif name != "prefetch":
            self._machine.escape(tuple(values), node, f"a pointer is passed to {name}")
        return self._unknowns.any(node.type, node, f"a value comes from {name}")

    def _atomic(
        self, name: str, node: AstNode, operands: list[AstNode], pointers: list[Value]
    ) -> None:
        kind, pointer = operands[0].type.pointee, pointers[0]
        in_buffers = any(type(each) is Pointer and max(each.targets) >= 0 for each in pointers)
        if kind and kind.space == LOCAL and not in_buffers:
            return
        match = _ATOMIC.fullmatch(name)
        operation = _REDUCTIONS.get(match[1]) if match and kind and kind.is_integer else None
        is_followed = type(pointer) is Pointer and min(pointer.targets) >= -1
        if is_followed and node in self._machine.float_sums.exchanges:
            self._storage.touch(
                pointer, Reduction("add", f"<f{kind.size}"), kind.size, node, kind=None
            )
        elif operation and is_followed and not self._machine.tree.is_used(node):
            is_signed = kind.is_signed and operation in ("minimum", "maximum")
            use = Reduction(operation, f"<{'i' if is_signed else 'u'}{kind.size}")
            self._storage.touch(pointer, use, kind.size, node, kind=None)
        else:
            how = "whose result is used" if operation and is_followed else "that cannot be combined"
            self._effects.signal(f"it uses global atomics ({name}, {how})", node)
            self._machine.escape(tuple(pointers), node, f"a pointer is passed to {name}")
            if match and kind and kind.size:  # it can still prove an overrun
                self._storage.touch(pointer, UPDATE, kind.size, node, kind=None)
