"""Describes a cluster as one OpenCL platform with one device.

A launch may go to any device, so each limit is the least among them, and each feature is one that
all share. Compute units and memory are added up. Images are the exception: a launch with images
goes only to devices that have them, so one such device is enough, and only those count.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from node import wire
from node.queries import QUERIES
from node.version import VERSION

from ..net.link import Link
from ..plan.hardware import Traits
from ..plan.images import Formats, ImageKind
from ..runtime.device import RemoteDevice
from .extensions import shared_extensions
from .protocol import PrivateName, as_text, as_uint, as_ulong, pack_table

Answers = dict[int, bytes]  # by the number of a CL_* name

# Libraries look for other vendors' names inside this one, as pyopencl does for "ati".
_NAME = "clspan"  # nodes know it too, and pass over a platform of this name
_TYPE_BITS = {"cpu": 2, "gpu": 4, "accelerator": 8}
_ALIGNMENT = 128  # bytes in a long16, the widest type
_WIDE_QUERY = re.compile(r"max_parameter_size|.*_(cache_size|buffer_size|fp_config)|image.*_max_.*")
_TYPE_EXTENSIONS = {"double": "cl_khr_fp64", "half": "cl_khr_fp16"}

_CONSTANTS: Answers = {
    0x0902: as_text(_NAME),  # CL_PLATFORM_NAME
    0x0903: as_text(_NAME),  # CL_PLATFORM_VENDOR
    0x0901: as_text(f"OpenCL 1.2 {_NAME} {VERSION}"),  # CL_PLATFORM_VERSION
    0x0904: as_text("cl_khr_icd"),  # CL_PLATFORM_EXTENSIONS
    0x0920: as_text("CLSPAN"),  # CL_PLATFORM_ICD_SUFFIX_KHR
    0x1001: as_uint(0),  # CL_DEVICE_VENDOR_ID
    0x1003: as_uint(3),  # CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS
    0x101A: as_uint(_ALIGNMENT),  # CL_DEVICE_MIN_DATA_TYPE_ALIGN_SIZE
    0x1025: as_ulong(1),  # CL_DEVICE_PROFILING_TIMER_RESOLUTION
    0x1027: as_uint(True),  # CL_DEVICE_AVAILABLE
    0x1028: as_uint(True),  # CL_DEVICE_COMPILER_AVAILABLE
    0x1029: as_ulong(1),  # CL_DEVICE_EXECUTION_CAPABILITIES: no native kernels
    0x102A: as_ulong(3),  # CL_DEVICE_QUEUE_PROPERTIES: out of order, and profiling
    0x102B: as_text(f"{_NAME} cluster"),  # CL_DEVICE_NAME
    0x102C: as_text(_NAME),  # CL_DEVICE_VENDOR
    0x102D: as_text(VERSION),  # CL_DRIVER_VERSION
    0x1035: as_uint(False),  # CL_DEVICE_HOST_UNIFIED_MEMORY
    0x103D: as_text(f"OpenCL C 1.2 {_NAME}"),  # CL_DEVICE_OPENCL_C_VERSION
    0x103E: as_uint(True),  # CL_DEVICE_LINKER_AVAILABLE
    0x103F: as_text(""),  # CL_DEVICE_BUILT_IN_KERNELS
    0x1043: as_uint(0),  # CL_DEVICE_PARTITION_MAX_SUB_DEVICES
    0x1044: as_ulong(0),  # CL_DEVICE_PARTITION_PROPERTIES
    0x1045: as_ulong(0),  # CL_DEVICE_PARTITION_AFFINITY_DOMAIN
    0x1046: as_ulong(0),  # CL_DEVICE_PARTITION_TYPE
    0x1047: as_uint(1),  # CL_DEVICE_REFERENCE_COUNT
    0x1048: as_uint(True),  # CL_DEVICE_PREFERRED_INTEROP_USER_SYNC
}

# Programs ask for these features of later versions without looking at the version first.
_NO_LATER_FEATURES: Answers = {
    0x0905: as_ulong(0),  # CL_PLATFORM_HOST_TIMER_RESOLUTION
    0x104A: as_uint(0),  # CL_DEVICE_IMAGE_PITCH_ALIGNMENT
    0x104B: as_uint(0),  # CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT
    0x104C: as_uint(0),  # CL_DEVICE_MAX_READ_WRITE_IMAGE_ARGS
    0x104D: as_ulong(0),  # CL_DEVICE_MAX_GLOBAL_VARIABLE_SIZE
    0x104E: as_ulong(0),  # CL_DEVICE_QUEUE_ON_DEVICE_PROPERTIES
    0x104F: as_uint(0),  # CL_DEVICE_QUEUE_ON_DEVICE_PREFERRED_SIZE
    0x1050: as_uint(0),  # CL_DEVICE_QUEUE_ON_DEVICE_MAX_SIZE
    0x1051: as_uint(0),  # CL_DEVICE_MAX_ON_DEVICE_QUEUES
    0x1052: as_uint(0),  # CL_DEVICE_MAX_ON_DEVICE_EVENTS
    0x1053: as_ulong(0),  # CL_DEVICE_SVM_CAPABILITIES
    0x1054: as_ulong(0),  # CL_DEVICE_GLOBAL_VARIABLE_PREFERRED_TOTAL_SIZE
    0x1055: as_uint(0),  # CL_DEVICE_MAX_PIPE_ARGS
    0x1056: as_uint(0),  # CL_DEVICE_PIPE_MAX_ACTIVE_RESERVATIONS
    0x1057: as_uint(0),  # CL_DEVICE_PIPE_MAX_PACKET_SIZE
    0x105B: as_text(""),  # CL_DEVICE_IL_VERSION
    0x105C: as_uint(0),  # CL_DEVICE_MAX_NUM_SUB_GROUPS
    0x105D: as_uint(False),  # CL_DEVICE_SUB_GROUP_INDEPENDENT_FORWARD_PROGRESS
    0x1065: as_uint(False),  # CL_DEVICE_NON_UNIFORM_WORK_GROUP_SUPPORT
    0x1068: as_uint(False),  # CL_DEVICE_WORK_GROUP_COLLECTIVE_FUNCTIONS_SUPPORT
    0x1069: as_uint(False),  # CL_DEVICE_GENERIC_ADDRESS_SPACE_SUPPORT
    0x1070: as_ulong(0),  # CL_DEVICE_DEVICE_ENQUEUE_CAPABILITIES
    0x1071: as_uint(False),  # CL_DEVICE_PIPE_SUPPORT
}

# The least that cl_khr_integer_dot_product promises: packed inputs, and no word on speed.
_DOT_PRODUCT: Answers = {
    0x1073: as_ulong(1),  # CL_DEVICE_INTEGER_DOT_PRODUCT_CAPABILITIES_KHR
    0x1074: as_uint(*[False] * 6),  # its ACCELERATION_PROPERTIES_8BIT_KHR
    0x1075: as_uint(*[False] * 6),  # its ACCELERATION_PROPERTIES_4x8BIT_PACKED_KHR
}


@dataclass(frozen=True)
class VirtualDevice:
    """The one device that programs see. `table` holds the answers to all their queries."""

    type: str  # "cpu", "gpu" or "accelerator"
    is_type_set: bool  # by the user; otherwise a program gets the type that it asks for
    is_embedded: bool
    extensions: tuple[str, ...]
    compute_units: int
    clock_mhz: int
    global_memory: int
    largest_buffer: int
    local_memory: int
    max_work_group_size: int
    max_work_item_sizes: tuple[int, ...]
    address_bits: int
    queries: dict[str, int]  # by the names in `node.queries`
    drivers: tuple[tuple[str, str, str], ...]  # each platform, model and version among the nodes
    image_formats: Formats  # empty if no device has images
    has_imageless_part: bool  # some device has none

    @property
    def has_images(self) -> bool:
        return bool(self.image_formats)

    @functools.cached_property
    def table(self) -> bytes:
        answers = {**_CONSTANTS, **_NO_LATER_FEATURES, **self._capabilities()}
        formats = self._format_entries()
        # pyopencl keeps generated kernels by the device's name and version. So the version changes
        # with all that they may depend on, but not with the number of nodes.
        digest = hashlib.sha256(repr((answers, formats, self.drivers)).encode()).hexdigest()[:12]
        answers[0x102F] = as_text(f"OpenCL 1.2 {_NAME} {digest}")  # CL_DEVICE_VERSION
        answers.update(self._sizes())
        entries = [(name, 0, value) for name, value in sorted(answers.items())]
        return pack_table(entries + formats)

    def _format_entries(self) -> list[tuple[int, int, bytes]]:
        names = PrivateName.READABLE_FORMATS, PrivateName.WRITABLE_FORMATS
        return [
            (name, kind, as_uint(*itertools.chain.from_iterable(formats)))
            for kind, by_access in self.image_formats.items()
            for name, formats in zip(names, by_access)
        ]

    def _capabilities(self) -> Answers:
        profile = as_text("EMBEDDED_PROFILE" if self.is_embedded else "FULL_PROFILE")
        return {
            0x0900: profile,  # CL_PLATFORM_PROFILE
            0x1000: as_ulong(_TYPE_BITS[self.type]),  # CL_DEVICE_TYPE
            PrivateName.DEVICE_TYPE_IS_SET: as_ulong(self.is_type_set),
            0x1004: as_ulong(self.max_work_group_size),  # CL_DEVICE_MAX_WORK_GROUP_SIZE
            0x1005: as_ulong(*self.max_work_item_sizes),  # CL_DEVICE_MAX_WORK_ITEM_SIZES
            0x100D: as_uint(self.address_bits),  # CL_DEVICE_ADDRESS_BITS
            0x1023: as_ulong(self.local_memory),  # CL_DEVICE_LOCAL_MEM_SIZE
            0x102E: profile,  # CL_DEVICE_PROFILE
            0x1030: as_text(" ".join(self.extensions)),  # CL_DEVICE_EXTENSIONS
            **(_DOT_PRODUCT if "cl_khr_integer_dot_product" in self.extensions else {}),
            **{
                QUERIES[name]: (as_ulong if _WIDE_QUERY.fullmatch(name) else as_uint)(value)
                for name, value in self.queries.items()
            },
        }

    def _sizes(self) -> Answers:
        return {
            0x1002: as_uint(self.compute_units),  # CL_DEVICE_MAX_COMPUTE_UNITS
            0x100C: as_uint(self.clock_mhz),  # CL_DEVICE_MAX_CLOCK_FREQUENCY
            0x1010: as_ulong(self.largest_buffer),  # CL_DEVICE_MAX_MEM_ALLOC_SIZE
            0x101F: as_ulong(self.global_memory),  # CL_DEVICE_GLOBAL_MEM_SIZE
        }


def describe(devices: Sequence[RemoteDevice], device_type: str | None) -> VirtualDevice:
    """Describes one or more devices as one, whose type is `device_type` or else their commonest."""
    traits = [device.traits for device in devices]
    extensions = shared_extensions(traits)
    address_bits = min(each.address_bits for each in traits)
    memory = _pooled_memory(devices)
    return VirtualDevice(
        type=device_type or _commonest_type(traits),
        is_type_set=bool(device_type),
        is_embedded=any(each.is_embedded for each in traits),
        extensions=extensions,
        compute_units=sum(each.compute_units for each in traits),
        clock_mhz=min(each.clock_mhz for each in traits),
        global_memory=memory,
        # A buffer may span all the nodes, as long as their kernels can address its bytes.
        largest_buffer=min(memory, 2**address_bits - _ALIGNMENT),
        local_memory=min(each.local_memory for each in traits),
        max_work_group_size=min(each.max_work_group_size for each in traits),
        max_work_item_sizes=tuple(min(t.max_work_item_sizes[n] for t in traits) for n in range(3)),
        address_bits=address_bits,
        queries=_shared_queries(traits, extensions),
        drivers=tuple(sorted({each.arithmetic for each in traits})),
        image_formats=_shared_formats([t.image_formats for t in traits if t.image_formats]),
        has_imageless_part=not all(each.image_formats for each in traits),
    )


def _commonest_type(traits: Iterable[Traits]) -> str:
    """In a tie, as on machines that each have a CPU and a GPU, the GPU does most of the work."""
    counts = Counter(each.type for each in traits)
    return max(("gpu", "accelerator", "cpu"), key=counts.__getitem__)


def _pooled_memory(devices: Iterable[RemoteDevice]) -> int:
    """A node's devices share its budget, so together they hold no more than that."""
    held: Counter[Link] = Counter()
    for device in devices:
        held[device.link] += device.memory.capacity
    return sum(min(nbytes, link.memory) for link, nbytes in held.items())


def _shared_formats(formats: Sequence[Formats]) -> Formats:
    def shared(kind: int, is_written: bool) -> list[tuple[int, int]]:
        return sorted(set.intersection(*(set(each[kind][is_written]) for each in formats)))

    return {kind: [shared(kind, False), shared(kind, True)] for kind in ImageKind if formats}


def _shared_queries(traits: Sequence[Traits], extensions: Sequence[str]) -> dict[str, int]:
    lacking = {kind for kind, extension in _TYPE_EXTENSIONS.items() if extension not in extensions}
    shared = {}
    for name in QUERIES:
        values = [each.queries[name] for each in traits]
        if not lacking.isdisjoint(name.split("_")):
            shared[name] = 0
        elif "image" in name or name == "max_samplers":
            shared[name] = min((t.queries[name] for t in traits if t.image_formats), default=0)
        elif name.endswith("_fp_config"):
            shared[name] = functools.reduce(operator.and_, values)
        elif name == "mem_base_addr_align":  # in bits; sub-buffers must suit every node
            shared[name] = max(*values, 8 * _ALIGNMENT)
        elif name == "local_mem_type":  # CL_GLOBAL is the greater, and promises less than CL_LOCAL
            shared[name] = max(values)
        else:
            shared[name] = min(values)
    shared["printf_buffer_size"] = min(shared["printf_buffer_size"], wire.MAX_PRINTED)
    return shared
