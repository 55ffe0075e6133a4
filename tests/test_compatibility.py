"""The harness of `make proof`: it must notice every kind of difference, and outlive its tests."""

import sys

import pytest

from proof import outputs, sides
from proof.results import CRASH, FAIL, PASS, SKIP, TIMEOUT, Result
from proof.suites import SUITES, Suite
from proof.verdicts import DOCS, Difference, differences, doubts_about_report, read_allowances


def outcomes(plain, ours):
    return [(name, outcome) for name, outcome, _ in differences(plain, ours)]


def test_whatever_passes_on_the_plain_driver_must_pass_alike():
    plain = Result("t", PASS, parts={"a": PASS, "b": PASS, "c": SKIP}, answers={"sum": "1"})
    assert outcomes(plain, plain) == []
    assert outcomes(plain, None) == [("t", "not run")]
    for status in SKIP, FAIL, CRASH, TIMEOUT:
        assert outcomes(plain, Result("t", status)) == [("t", status)]
    assert outcomes(plain, Result("t", PASS, parts={"a": SKIP}, answers={"sum": "2"})) == [
        ("t: a", SKIP),
        ("t: b", "missing"),
        ("t: sum", "different"),
    ]


def test_a_failure_on_the_plain_driver_excuses_only_itself():
    assert outcomes(Result("t", FAIL), Result("t", CRASH)) == []
    assert outcomes(Result("t", TIMEOUT), None) == [("t", "undecided")]
    plain = Result("t", FAIL, parts={"a": PASS, "b": FAIL})
    assert outcomes(plain, plain) == []
    assert outcomes(plain, Result("t", FAIL, parts={"a": FAIL, "b": FAIL})) == [("t: a", FAIL)]


def test_an_exception_allows_one_outcome_of_its_own_tests():
    page = "# A\n\n## Exceptions\n\n| piglit | `x[1]`, `image*` | skip | No images. |\n\n## B\n"
    allowances = read_allowances(page + "| piglit | `*` | fail | Another table. |\n")

    def is_allowed(suite, name, outcome):
        return any(each.covers(suite, Difference(name, outcome)) for each in allowances)

    assert is_allowed("piglit", "x[1]", SKIP) and is_allowed("piglit", "image-read", SKIP)
    assert not is_allowed("piglit", "image-read", FAIL)
    assert not is_allowed("piglit", "x1", SKIP) and not is_allowed("pyopencl", "image", SKIP)


def test_the_docs_excuse_no_wrong_answer_or_crash():
    allowances = read_allowances(DOCS.read_text())
    assert allowances and {each.suite for each in allowances} <= set(SUITES)
    assert {each.outcome for each in allowances} <= {SKIP, "missing", FAIL}


def test_the_report_must_have_the_launches_and_the_nodes():
    results = [Result("a", PASS, launches=2), Result("b", PASS, launches=1)]
    kernel = {"launches": 3, "work": {"n1/0": 0.5, "n2/0": 0.5}}
    assert not list(doubts_about_report(results, [kernel], 2))
    for kernels, nodes in [([], 0), ([{**kernel, "launches": 2}], 0), ([kernel], 3)]:
        assert list(doubts_about_report(results, kernels, nodes))


def test_a_suite_may_need_its_kernels_split():
    split = {"name": "k", "launches": 1, "work": {"n1/0": 0.5, "n2/0": 0.5}, "why_whole": None}
    assert not list(doubts_about_report([], [split], 0, must_split=True))
    for whole in {"why_whole": "a race"}, {"work": {"n1/0": 1, "n2/0": 0}}:
        assert list(doubts_about_report([], [{**split, **whole}], 0, must_split=True))


def test_programs_that_exit_with_zero_can_still_fail():
    heading = "Clock frequency : 1 MHz\n\n    Single-precision compute (GFLOPS)\n"
    assert outputs.clpeak("t", heading + "      float   : 1.25\n", 0).parts == {"float": PASS}
    for rest in "", "      float   : inf\n", "      float   : 1.25\n      Tests skipped\n":
        assert outputs.clpeak("t", heading + rest, 0).status == FAIL
    listing = "#PLATFORMS  1\n[X/*]  #DEVICES  1\n[X/0]  CL_DEVICE_NAME  "
    assert outputs.clinfo("t", listing + "x", 0).status == PASS
    assert outputs.clinfo("t", listing + "<get CL_DEVICE_NAME : error -30>", 0).status == FAIL
    assert outputs.clblast("t", "* All tests skipped", 0).status == FAIL
    assert outputs.piglit("t", "", 0).status == FAIL


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["programs", "pytest"])
def test_a_crash_or_a_hang_costs_one_test(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "CACHE", tmp_path)
    bodies = {
        "test_crash": "import os; os.kill(os.getpid(), 9)",
        "test_hang": "import time; time.sleep(100)",
        "test_wrong": "assert 0",
        "test_right": """print('PIGLIT: {"result": "pass"}')""",
    }
    suite = Suite("1", tmp_path, parser="piglit", limit=3)
    if kind == "programs":
        suite.programs = {name: [sys.executable, "-c", body] for name, body in bodies.items()}
    else:
        suite.pytest_files = ["cases.py"]
        (tmp_path / "cases.py").write_text("".join(f"def {x}(): {y}\n" for x, y in bodies.items()))
    side = sides.PlainSide(kind, suite)
    side.run(side.list_tests())
    results = sides.PlainSide(kind, suite).results().values()
    assert [result.status for result in results] == [CRASH, TIMEOUT, FAIL, PASS]
