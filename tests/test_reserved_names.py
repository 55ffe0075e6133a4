"""No kernel of ours uses a name that OpenCL C reserves.

PoCL accepts these as ordinary names, but other drivers declare some, as Apple's does `quad`.
"""

import ast
import re

import pytest
from services import ROOT

# From "Reserved Data Types" and "Keywords" in the OpenCL C specification, less the names that
# every compiler implements, and so already refuses to see declared.
RESERVED = re.compile(
    r"""
    bool\d+ | quad\d* | complex | imaginary | (float|double)\d+x\d+
    | (u?(char|short|int|long)|half|float|double)(?!(2|3|4|8|16)$)\d+
    | (__)?generic | uniform | pipe | (__)?read_write
    | (queue|ndrange|clk_event|reserve_id)_t | image2d(_array)?(_msaa)?_depth_t
    """,
    re.VERBOSE,
)
RESERVED_PAIR = re.compile(r"\bu?long\s+(?:long|double)\d*\b")
COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"')
IS_OPENCL = re.compile(r"kernel\s+void|#define\b|get_\w+_id\(")


def reserved_names(source):
    code = COMMENT_OR_STRING.sub(" ", source)
    names = re.findall(r"\b[A-Za-z_]\w*", code)
    return {*filter(RESERVED.fullmatch, names), *RESERVED_PAIR.findall(code)}


def sources_in(file):
    """The strings of a Python file that are OpenCL C. An f-string counts as one string."""
    if not IS_OPENCL.search(python := file.read_text()):
        return
    for node in ast.walk(ast.parse(python)):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        text = " ".join(str(part.value) for part in parts if isinstance(part, ast.Constant))
        if IS_OPENCL.search(text):
            yield text


@pytest.mark.parametrize(
    "name",
    [
        *("quad", "quad4", "bool2", "complex", "float4x4", "int5", "uchar32", "float1"),
        *("generic", "uniform", "pipe", "queue_t", "long long", "ulong long2", "long double"),
    ],
)
def test_a_reserved_name_is_found(name):
    assert reserved_names(f"typedef float4 {name};") == {name}


def test_other_names_and_comments_are_not():
    assert not reserved_names("float16 quads, load_quad; uint3 pipes; // quad\n/* complex\n */")


def test_kernel_files():
    files = [*ROOT.glob("kernels/*.cl"), *ROOT.glob("samples/**/*.cl")]
    assert files
    assert not {file.name: names for file in files if (names := reserved_names(file.read_text()))}


def test_kernels_in_python_files():
    folders = "master", "node", "samples", "benchmarks"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    sources = [(file, source) for file in files for source in sources_in(file)]
    assert {file.relative_to(ROOT).parts[0] for file, _ in sources} == set(folders)
    assert not [(file, names) for file, source in sources if (names := reserved_names(source))]
