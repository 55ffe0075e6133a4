"""Turns what each program prints, and its exit status, into a result."""

from __future__ import annotations

import json
import re

from .results import FAIL, PASS, SKIP, Result

# What a kernel's author relies on. The rest of clinfo's listing describes the cluster.
_SHARED_PROPERTIES = re.compile(
    r"CL_DEVICE_(ADDRESS_BITS|ENDIAN_LITTLE|PROFILE|(SINGLE|DOUBLE|HALF)_FP_CONFIG|"
    r"(PREFERRED|NATIVE)_VECTOR_WIDTH_\w+|MAX_WORK_(GROUP_SIZE|ITEM_\w+)|LOCAL_MEM_SIZE|"
    r"(COMPILER_|LINKER_)?AVAILABLE)"
)


def _result(test: str, has_passed: bool, text: str, **more: object) -> Result:
    last_lines = " / ".join(filter(None, map(str.strip, text.splitlines()[-4:])))
    return Result(test, PASS if has_passed else FAIL, "" if has_passed else last_lines, **more)


def piglit(test: str, text: str, status: int | None) -> Result:
    result = Result(test, FAIL, launches=text.count("Validating results..."))
    for line in re.findall(r"(?m)^PIGLIT: (\{.*\})$", text):
        try:
            message = json.loads(line)
        except ValueError:  # standard error came in between
            continue
        for part, outcome in message.get("subtest", {}).items():
            if result.parts.get(part, PASS) == PASS:  # some files use a name twice
                result.parts[part] = outcome
        result.status = message.get("result", result.status)
    if status and result.status in (PASS, SKIP):
        result.status = FAIL
    if result.status != PASS:
        causes = re.findall(r"(?mi)^.*(?:error|fail|skip|support|expect|clspan:).*$", text)
        result.note = " / ".join(line.strip() for line in causes[:3] if "PIGLIT" not in line)
    return result


def clinfo(test: str, text: str, status: int | None) -> Result:
    """Its subtests are the extensions that the device claims."""
    properties = dict(re.findall(r"(?m)^\[\w+/0\] +(CL_\w+) *(.*)$", text))
    refused = re.findall(r"<.*error.*>", text)
    platforms = re.findall(r"(?m)^#PLATFORMS +(\d+)", text)
    devices = re.findall(r"#DEVICES +(\d+)", text)
    return _result(
        test,
        status == 0 and platforms == devices == ["1"] and not refused,
        "\n".join(refused) or f"it lists {platforms} platforms, with {devices} devices",
        parts=dict.fromkeys(properties.get("CL_DEVICE_EXTENSIONS", "").split(), PASS),
        answers={name: x for name, x in properties.items() if _SHARED_PROPERTIES.fullmatch(name)},
    )


def clpeak(test: str, text: str, status: int | None) -> Result:
    """Its subtests are its figures, which must be there but may differ. It exits with 0 anyway."""
    figures = re.findall(r"(?m)^ +(\S.*?) +: (\S+)(?: us)?$", text.partition("Clock frequency")[2])
    parts = {name: PASS if re.fullmatch(r"\d+\.\d+", x) else FAIL for name, x in figures}
    has_passed = status == 0 and set(parts.values()) == {PASS} and "Tests skipped" not in text
    launches = 0 if test == "transfer-bandwidth" else len(parts)
    return _result(test, has_passed, text, parts=parts, launches=launches)


def clblast(test: str, text: str, status: int | None) -> Result:
    """Its answers are how many cases passed, skipped and failed, in each group of each routine."""
    text, answers, launches = re.sub(r"\x1b\[\d+m", "", text), {}, 0
    for routine, section in re.findall(r"(?s)tests for the '(\w+)'(.*?)(?=Starting|\Z)", text):
        groups = re.findall(r"(?s)Testing ('.*?' for '.*?'):\n(.*?)Pass rate.*?: (.*?)\n", section)
        for group, marks, counts in groups:
            answers[f"{routine} {group}"] = counts
            # A colon is a case with a right result, where a full stop is a right error code.
            launches += marks.count(":") if "regular behaviour" in group else 0
    return _result(test, status == 0 and launches > 0, text, answers=answers, launches=launches)


def ffmpeg(test: str, text: str, status: int | None) -> Result:
    """Its answers are the frames' checksums. A filter launches a kernel or more on each plane."""
    frames = re.findall(r"(?m)^0,.*, (\w{32})$", text)
    answers = {f"frame {number}": checksum for number, checksum in enumerate(frames)}
    has_passed = status == 0 and len(set(frames)) > 1
    return _result(test, has_passed, text, answers=answers, launches=3 * len(frames))
