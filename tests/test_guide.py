"""Runs the code in docs/guide.md and the README, and compares its output with what they show."""

from __future__ import annotations

import contextlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.parser
import pytest
from PIL import Image
from services import ROOT, Service

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

BIN = Path(sys.executable).parent
NOT_RUN = (
    "make demo",  # these two made the venv that the tests run in
    ". .venv/bin/activate",
    "clspan deploy ",  # needs other machines
    "clspan node ",  # the fixture `nodes` runs these
    "python samples/hub_resnet.py resnet50.onnx",  # a small model stands in for the download
)
# Times, shares and traffic depend on the machine's load, and a checksum on its driver.
MEASURED = r"[\d.]+(e-\d+)?( [kM]?B\b| s\b|%)|\d+\.\d{4}\b|checksum \w+"
MEANS = """
<ir_version: 8, opset_import: ["": 17]>
means (float[n, 3, 224, 224] images) => (float[n, 3] scores) {
    pooled = GlobalAveragePool(images)
    scores = Flatten(pooled)
}"""


class Example(NamedTuple):
    language: str
    code: str
    shown: str  # the block of text that follows it, if any


def examples(page):
    """Lists the page's blocks of code under each of its headings."""
    block = r"(?ms)^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    parts = re.split(r"(?m)^## (.*)", (ROOT / page).read_text(encoding="utf-8"))
    found = ([Example(*each) for each in re.findall(block, part)] for part in parts[2::2])
    return {heading: each for heading, each in zip(parts[1::2], found) if each}


GUIDE = examples("docs/guide.md")
PICTURES = "A model on a folder of pictures"


@pytest.fixture(scope="module")
def nodes():
    """The nodes that the guide starts on one machine."""
    lines = [line for each in GUIDE["A first cluster"] for line in each.code.splitlines()]
    commands = [shlex.split(line) for line in lines if line.startswith("clspan node ")]
    how = {"python": BIN / "clspan", "script": "node", "environment": {"PYTHONPATH": str(ROOT)}}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Service(*words[2:], **how)) for words in commands]


@pytest.fixture
def run(nodes, tmp_path, monkeypatch, capfd):
    """Runs an example in a folder that has the samples, and returns what it printed."""
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # Discovery would also hear the nodes of other tests.
    monkeypatch.setenv("CLSPAN_NODES", ",".join(node.address for node in nodes))

    def run_example(example):
        capfd.readouterr()
        if example.language == "python":  # in this process, which has the libraries loaded
            exec(example.code, {"__name__": "__main__"})
        else:
            lines = [line for line in example.code.splitlines() if not line.startswith(NOT_RUN)]
            subprocess.run(["sh", "-ec", "\n".join(lines)], check=True, timeout=200)
        return "".join(capfd.readouterr())

    return run_example


def outline(output, varying=MEASURED):
    return [" ".join(re.sub(varying, "#", line).split()) for line in output.splitlines()]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("heading", [each for each in GUIDE if each != PICTURES])
def test_a_part_prints_what_the_guide_shows(run, heading):
    assert any(example.shown for example in GUIDE[heading])
    for example in GUIDE[heading]:
        printed = run(example)
        assert set(outline(example.shown)) <= set(outline(printed)), printed
        if example.code == "clspan nodes\n":
            assert re.findall(r"(?m)^pi\d", printed) == ["pi1", "pi2"]


def test_the_model_gives_each_picture_its_class(run):
    """The model's classes are red, green and blue, so only their numbers differ from the guide."""
    onnx.save(onnx.parser.parse_model(MEANS), "resnet50.onnx")
    Path("photos").mkdir()
    Image.new("RGB", (300, 200), "blue").save("photos/cat.jpg")
    Image.new("RGB", (50, 80), "lime").save("photos/coffee.jpg")
    sample, script = GUIDE[PICTURES]
    likeliest = re.findall(r"(?m)^photos/(\w+).*\n.*class (\d)", run(sample))
    assert likeliest == [("cat", "2"), ("coffee", "1")]
    printed = run(script)
    assert re.findall(r"(\w+).jpg: class (\d)", printed) == likeliest
    assert outline(printed, r"\d+") == outline(script.shown, r"\d+")


def test_the_readmes_script_prints_what_its_comment_says(run):
    blocks = [each for part in examples("README.md").values() for each in part]
    (script,) = [each for each in blocks if each.language == "python"]
    assert run(script).split() == re.findall(r"print\(.*# (\S+)", script.code)


def test_the_readmes_picture_shows_the_benchmarks_figures():
    script = runpy.run_path(str(ROOT / "docs/draw_speedup.py"))
    is_current = script["PICTURE"].read_text(encoding="utf-8") == script["drawing"]()
    assert is_current, "run python docs/draw_speedup.py"
