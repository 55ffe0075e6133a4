"""Seeded damage to files: to their bytes, to the fields of a protobuf message, and to JSON."""

import copy
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from master.nn.onnx.proto import _messages
from master.nn.onnx.registry import OPERATORS

INTEGERS = [
    0,
    1,
    -1,
    2,
    3,
    -2,
    4,
    7,
    8,
    16,
    99,
    2**20,
    2**31 - 1,
    2**31,
    2**40,
    2**63 - 1,
    -(2**63),
]
REALS = [0.0, -1.0, 0.5, 1e30, math.inf, math.nan]
JSON_VALUES = [
    *INTEGERS,
    *REALS,
    10**400,
    None,
    True,
    "",
    "x",
    "O",
    "f2",
    "U999999999",
    [],
    [[]],
    {},
]
JSON_VALUES += [[0], [-1], ["x"], [2**15, 2**15], {"kind": "ReLU"}, {"kind": "Adam"}, {"kind": []}]
DTYPES = ["f4", "f8", "f2", "i8", "i4", "u1", "?", "c8"]


def damage_bytes(random, contents, within=None):
    """Changes, cuts, drops or repeats a few of the first `within` bytes."""
    at, length = random.randrange(within or len(contents)), random.choice([1, 1, 1, 2, 4, 30])
    middle = random.choice(
        [random.randbytes(length), bytes([contents[at] ^ 1 << random.randrange(8)])] * 3
        + [b"", contents[at : at + length] * 2, None]
    )
    if middle is None:
        return contents[:at]
    return contents[:at] + middle + contents[at + (1 if len(middle) == 1 else length) :]


def other_array(random, array):
    """With another value, type or shape."""
    match = random.randrange(3)
    if match == 0 and array.size:
        array = array.copy()
        value = random.choice(INTEGERS if array.dtype.kind == "i" else REALS)
        array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
        return array
    if match == 1:
        return array.astype(random.choice(DTYPES))
    shapes = [(), (0,), (1,), (2,), (array.size + 1,), (1, *array.shape), array.shape[::-1]]
    shapes += [array.shape[1:], (0, *array.shape[1:]), (*array.shape[:-1], 0)]
    return np.resize(array, random.choice(shapes))


def damage_model(random, model):
    """Changes one field of one message, a tensor, or adds an attribute."""
    messages = list(_messages(model))
    nodes = [each for each in messages if isinstance(each, onnx.NodeProto)]
    names = ["", "unknown", *(name for node in nodes for name in (*node.input, *node.output))]
    message, choice = random.choice(messages), random.random()
    if choice < 0.2 and nodes:
        node = random.choice(nodes)
        known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
        name, number = random.choice([*sorted(known), "axes", "bias"]), random.choice(INTEGERS)
        kept = [each for each in node.attribute if each.name != name]
        value = random.choice([number, number, [number] * random.choice([1, 2, 2, 4]), 0.5, "x"])
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
    elif choice < 0.3 and nodes:
        random.choice(nodes).op_type = random.choice(sorted(OPERATORS))
    elif choice < 0.5 and model.graph.initializer:
        tensor = random.choice(model.graph.initializer)
        try:
            array = other_array(random, numpy_helper.to_array(tensor))
        except (ValueError, TypeError, KeyError):
            return  # it is damaged already
        if array.dtype == object or random.random() < 0.1:
            text = helper.make_tensor(tensor.name, tensor.STRING, array.shape, [b"a"] * array.size)
            tensor.CopyFrom(text)
        else:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif message.ListFields():
        _damage_field(random, message, *random.choice(message.ListFields()), names)


def _damage_field(random, message, field, value, names):
    def other():
        if field.enum_type:
            return random.choice(field.enum_type.values).number
        return random.choice(
            {
                field.TYPE_STRING: names,
                field.TYPE_BYTES: [b"", b"\xff", b"SAME_UPPER", bytes(8)],
                field.TYPE_FLOAT: REALS,
                field.TYPE_INT32: range(-1, 30),
            }.get(field.type, INTEGERS)
        )

    is_list = hasattr(value, "append")
    action = random.choice(["change", "change", "drop", "repeat"] if is_list else ["change"] * 3)
    at = random.randrange(len(value)) if is_list else None
    if random.random() < 0.15 or (field.message_type and not is_list):
        message.ClearField(field.name)
    elif action == "repeat":
        value.append(value[at])
    elif action == "drop" or field.message_type:
        del value[at]
    elif is_list:
        value[at] = other()
    else:
        setattr(message, field.name, other())


def damage_json(random, root):
    """Changes, drops, repeats or renames one item, at any depth."""
    places, waiting = [], [root]
    while waiting:
        holder = waiting.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder))[:4]:
            places.append((holder, key))
            if isinstance(holder[key], (dict, list)):
                waiting.append(holder[key])
    (holder, key), choice = random.choice(places), random.random()
    if choice < 0.15:
        del holder[key]
    elif choice < 0.25 and isinstance(holder, list):
        holder.append(holder[key])
    elif choice < 0.25:
        holder[random.choice(["unknown", "predict", "cluster", "_learners"])] = holder[key]
    else:
        holder[key] = copy.deepcopy(random.choice(JSON_VALUES))
