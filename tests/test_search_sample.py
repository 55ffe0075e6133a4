"""The sample that searches a folder of texts."""

# ruff: noqa: F811  (fixtures are imported)
import codecs
import importlib
import io
import os
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from sample_mains import among_samples, main  # noqa: F401

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

TEXT = (
    "The café opens at nine.\n\nIt serves crème brûlée, and closes when the last guest has left.\n"
)


def write(files):
    for name, content in files.items():
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_a_text_reads_the_same_however_it_was_saved(capsys):
    windows = TEXT.replace("\n", "\r\n")
    files = {
        "plain.txt": TEXT,
        "bom.txt": windows.encode("utf-8-sig"),
        "notepad.txt": codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        "big-endian.txt": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        "ansi.txt": windows.encode("cp1252"),
        "a folder/mac [1]": unicodedata.normalize("NFD", TEXT).replace("\n", "\r"),
        os.fsdecode(b"-\xff\n.md"): TEXT.replace(" ", "\N{NO-BREAK SPACE}\t"),
    }
    write(files)
    texts = importlib.import_module("texts").read_texts(Path("texts"), "cp1252")
    assert texts == {Path("texts", name): TEXT for name in files}
    assert capsys.readouterr().err == "texts/ansi.txt is not UTF-8, so it is read as cp1252\n"


def test_what_is_not_text_is_named_and_what_is_hidden_is_not(capsys):
    read_texts, noise = importlib.import_module("texts").read_texts, np.random.default_rng(0)
    write({"empty": "", "blank\n": "\ufeff \r\n", "noise": noise.bytes(2000), "zeros": bytes(64)})
    write({".hidden": TEXT, ".git/config": TEXT})
    os.mkfifo("texts/pipe")
    Path("texts/link").symlink_to("nowhere")
    with pytest.raises(ValueError, match="texts holds no text"):
        read_texts(Path("texts"), "cp1252")
    named = re.findall(r"skipped texts/(.*?): ", capsys.readouterr().err)
    assert named == ["blank\\n", "empty", "link", "noise", "pipe", "zeros"]


@pytest.mark.parametrize("text", ["\n\n" + TEXT * 9, "word\n" * 99, "語" * 999], ids=len)
def test_passages_fit_and_lose_nothing(text):
    passages = list(importlib.import_module("texts").cut(text, lambda part: len(part) <= 70))
    assert max(len(part) for _, part in passages) <= 70
    assert "".join(part for _, part in passages).replace(" ", "") == "".join(text.split())
    for line, part in passages:
        assert part.split()[0] in text.splitlines()[line - 1]
        assert "café" not in text or part.endswith(".")


def test_search_finds_texts_by_meaning_with_the_scores_of_onnx_runtime(main, monkeypatch):
    minutes = "The committee met on Tuesday and approved the budget for the next quarter.\n\n"
    texts = {
        "cats.txt": "Kittens purr and chase mice.",
        "sub/sky.md": "Jupiter is the largest planet.",
        "long.txt": minutes * 40 + "Knead the dough, let it rise, and bake the loaf for an hour.",
    }
    write(texts)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa pet\r\n\nhow to make bread\nastronomy"))
    printed = main("app_search", "texts", "--top", "2").out
    assert re.findall(r"(?m)^(\S.*)\n.*  texts/(.*):", printed) == [
        ("a pet", "cats.txt"),
        ("how to make bread", "long.txt"),
        ("astronomy", "sub/sky.md"),
    ]
    hits = re.findall(r"(-?\d\.\d\d)  texts/.*:(\d+)", printed)
    assert len(hits) == 6
    assert int(hits[2][1]) > 64  # beyond the 512 tokens that the model could take at once

    embedding = importlib.import_module("embedding")
    model, words = embedding.find_model(None)
    session, tokenizer = onnxruntime.InferenceSession(model), embedding.read_tokenizer(words)

    def unpadded(text):
        ids = np.int64([tokenizer.encode(text).ids])
        given = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        mean = session.run(None, given)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    cosine = unpadded("a pet") @ unpadded(texts["cats.txt"])
    assert float(hits[0][0]) == pytest.approx(cosine, abs=0.0051)


LOOK_UP = """
<ir_version: 8, opset_import: ["": 17]>
words (int64[n, t] attention_mask, int64[n, t] input_ids) => (float[n, t, 2] states)
<float[3, 2] table = {9, 9, 1, 0, 0, 1}> { states = Gather(table, input_ids) }
"""
WORDS = """{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
"model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "cat": 1, "dog": 2}}}"""


def test_search_takes_a_model_folder_and_queries_of_any_length(main):
    write({"a": "cat cat cat dog dog dog dog", "b": "cat"})
    Path("model").mkdir()
    with pytest.raises(ValueError, match="model holds no ONNX file"):
        main("app_search", "texts", "cat", "--model", "model")
    onnx.save(onnx.parser.parse_model(LOOK_UP), "model/mine.onnx")
    with pytest.raises(ValueError, match=r"no tokenizer\.json beside"):
        main("app_search", "texts", "cat", "--model", "model")
    Path("model/tokenizer.json").write_text(WORDS)
    printed = main(
        "app_search", "texts", "--model", "model", "dog", "cat " * 128 + "dog " * 128
    ).out
    hits = re.findall(r"(\d\.\d\d)  texts/(.)", printed)
    assert hits == [("0.80", "a"), ("0.00", "b"), ("0.99", "a"), ("0.71", "b")]
