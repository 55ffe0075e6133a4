"""Turns texts into unit vectors, with a sentence transformer on the cluster."""

from __future__ import annotations

import bisect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from folders import beside, model_file
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import tqdm

from master import Cluster
from master.nn import load_onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LENGTHS = 32, 64, 96, 128  # in tokens; they are few, since each new shape is traced anew
TEXTS_AT_ONCE = 256
MOST_LETTERS_A_TOKEN = 16
INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"


def find_model(path: Path | None) -> tuple[Path, Path]:
    """Returns the ONNX file and the tokenizer's."""
    if not path:
        model, words = (
            hf_hub_download(REPOSITORY, x) for x in ("onnx/model.onnx", "tokenizer.json")
        )
        return Path(model), Path(words)
    if not (tokenizer := beside(file := model_file(path), "tokenizer.json")):
        raise ValueError(f"there is no tokenizer.json beside {file}")
    return file, tokenizer


def read_tokenizer(path: Path) -> Any:
    """Without the padding and truncation that the file may ask for."""
    try:
        settings = {**json.loads(path.read_bytes()), "padding": None, "truncation": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # Version 1 of the package needs this step, but Python 3.9 has only earlier ones.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # those raise nothing narrower
        raise ValueError(f"{path} cannot be read as a tokenizer: {error}") from None


class Embedder:
    def __init__(self, model: Path, tokenizer: Path, cluster: Cluster) -> None:
        self.tokenizer, self.model = read_tokenizer(tokenizer), load_onnx(model, cluster)
        inputs, outputs = self.model.inputs, self.model.outputs
        names = {each.name for each in inputs}
        if "input_ids" not in names or names - set(INPUTS):
            raise ValueError(f"{model} takes {', '.join(map(str, inputs))}, not a text's tokens")
        if "attention_mask" not in names:
            raise ValueError(
                f"{model} takes no attention_mask, so padding would change its results"
            )
        if outputs[0].name == "logits" or len(outputs[0].shape or "any") != 3:
            raise ValueError(f"{model} gives {outputs[0]}, not an embedding of each token")
        stated = (inputs[0].shape or (None,))[-1]
        self.lengths = (stated,) if stated else LENGTHS

    def fits(self, text: str) -> bool:
        longest = self.lengths[-1]  # the first test saves tokenising a whole book at each halving
        return len(text) <= MOST_LETTERS_A_TOKEN * longest and len(self.tokens(text)) <= longest

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Returns a row for each text. All must fit."""
        groups: dict[int, list[int]] = {}
        for row, text in enumerate(texts):
            length = self.lengths[bisect.bisect_left(self.lengths, len(self.tokens(text)))]
            groups.setdefault(length, []).append(row)
        vectors = None
        with tqdm(total=len(texts), unit=" passages", delay=1, leave=False, disable=None) as bar:
            for length, group in groups.items():
                for start in range(0, len(group), TEXTS_AT_ONCE):
                    rows = group[start : start + TEXTS_AT_ONCE]
                    batch = self.embed_batch([texts[row] for row in rows], length)
                    if vectors is None:
                        vectors = np.empty((len(texts), batch.shape[1]), np.float32)
                    vectors[rows] = batch
                    bar.update(len(rows))
        return vectors

    def embed_batch(self, texts: list[str], length: int) -> np.ndarray:
        ids, mask, types, positions = np.zeros((4, len(texts), length), np.int64)
        positions[:] = np.arange(length)
        for row, tokens in enumerate(map(self.tokens, texts)):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        given = dict(zip(INPUTS, (ids, mask, types, positions)))
        outputs = self.model.predict(*(given[each.name] for each in self.model.inputs))
        states = outputs[0] if isinstance(outputs, list) else outputs
        # The sum over the tokens has the direction of their mean.
        return unit(np.einsum("bt,btf->bf", mask.astype(np.float32), states))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
