"""Reads and writes checkpoints, in the format that docs/training.md describes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from ..graph.builder import MOST_AXES
from . import layers
from .chain import Chain
from .files import FilePath, write_atomically
from .learner import History, Learner
from .records import (
    expect,
    expect_count,
    expect_dtype,
    expect_keys,
    expect_real,
    from_json,
    to_json,
)
from .samples import Data

FORMAT, VERSION = "clspan", 1
_MOMENTS = "first_moment.", "second_moment."
_HASHED_BYTES = 16 << 20


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file."""

    estimator: str
    parameters: dict[str, Any]
    fitted: dict[str, Any]  # what the estimator knows of its data
    data: str | None  # the training set's fingerprint, if a run wrote it
    learners: list[Learner]


def fingerprint(data: Data) -> str:
    """Hashes a training set, so that a run resumes only on the same data."""
    x, digest = data.x, hashlib.sha256(repr(data.x.shape).encode())
    given = [x] if isinstance(x, np.ndarray) else [x.data, x.indices, x.indptr]
    for array in (each for each in (*given, *data[1:]) if each is not None and each.size):
        rows = max(_HASHED_BYTES // (8 * array[0].size), 1)
        for start in range(0, len(array), rows):
            digest.update(np.ascontiguousarray(array[start : start + rows], "<f4").data)
    return digest.hexdigest()


def write(path: FilePath, checkpoint: Checkpoint) -> None:
    tensors, networks = {}, []
    for number, learner in enumerate(checkpoint.learners):
        chain, moments = learner.chain, learner.moments
        learner.check_finite()  # or it would replace a file that can still be used
        vectors = {"": learner.weights, **dict(zip(_MOMENTS, moments)), "best.": learner.best}
        for prefix, vector in vectors.items():
            for name, view in chain.tensors(vector).items() if vector is not None else ():
                tensors[_prefix(number) + prefix + name] = np.ascontiguousarray(view)
        shape = {"layers": chain.layers, "input_shape": chain.input_shape}
        networks.append({**shape, "dtype": chain.dtype.name, **dataclasses.asdict(learner.history)})
    contents = dict(zip(Checkpoint._fields[:4], checkpoint), networks=networks)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "contents": to_json(contents)}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[Checkpoint]:
    """Gives the file's contents. A ValueError from the caller's own checks names the file too."""
    name = os.fspath(path)
    with open(name, "rb"):  # its errors name the file and the cause
        pass
    try:
        yield _read(name)
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as a checkpoint: {error}") from None


def _read(name: str) -> Checkpoint:
    with safetensors.safe_open(name, "np") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError("clspan did not write it")
        if (version := metadata.get("format_version", "missing")) != str(VERSION):
            raise ValueError(f"its format version is {version}, and this clspan reads {VERSION}")
        tensors = {}
        for key in file.keys():  # noqa: SIM118
            if (dtype := file.get_slice(key).get_dtype()) not in ("F16", "F32", "F64"):
                raise ValueError(f"the tensor {key!r} has the type {dtype}")
            tensors[key] = file.get_tensor(key)
    if "contents" not in metadata:
        raise ValueError("'contents' is missing from its metadata")
    contents = from_json(metadata["contents"])
    expect_keys("its contents", contents, (*Checkpoint._fields[:4], "networks"))
    if not (networks := expect("its networks", contents["networks"], list)):
        raise ValueError("it has no network")
    return Checkpoint(
        expect("its estimator", contents["estimator"], str),
        expect("its parameters", contents["parameters"], dict),
        expect("its fitted attributes", contents["fitted"], dict),
        expect("its training set's hash", contents["data"], str, type(None)),
        [_learner(number, record, tensors) for number, record in enumerate(networks)],
    )


def _prefix(network: int) -> str:
    return f"network_{network}." if network else ""


def _learner(number: int, record: Any, tensors: dict[str, np.ndarray]) -> Learner:
    names = (field.name for field in dataclasses.fields(History))
    expect_keys(f"network {number}", record, ("layers", "input_shape", "dtype", *names))
    chain = _chain(record)

    def group(kind: str) -> dict[str, np.ndarray]:
        start = _prefix(number) + kind
        return {key[len(start) :]: x for key, x in tensors.items() if key.startswith(start)}

    def weights(kind: str) -> np.ndarray:
        if not np.isfinite(vector := chain.vector(group(kind), chain.size)).all():
            raise ValueError("its weights have values that are not finite")
        return vector

    first, second = map(group, _MOMENTS)
    groups = [first, second] if second else [first] if first else []
    latest, history = weights(""), _history(record)
    vectors = [chain.vector(each, chain.learnt_size) for each in groups]
    moments = np.array(vectors, chain.dtype).reshape(-1, chain.learnt_size)
    return Learner(chain, latest, history, moments, weights("best.") if group("best.") else None)


def _chain(record: dict[str, Any]) -> Chain:
    listed = [expect("a layer", x, *layers.KINDS) for x in expect("layers", record["layers"], list)]
    lengths = expect("input_shape", record["input_shape"], list)
    if not 0 < len(lengths) < MOST_AXES:
        raise ValueError(f"input_shape cannot be {lengths!r:.80}")
    shape = [expect_count("a length in input_shape", length, 1) for length in lengths]
    if (dtype := expect_dtype(record["dtype"])) not in (np.float32, np.float64):
        raise ValueError(f"a network's dtype cannot be {dtype}")
    return Chain(tuple(listed), tuple(shape), dtype)


def _history(record: dict[str, Any]) -> History:
    def reals(name: str) -> list[float]:
        return [expect_real(f"one of {name}", x) for x in expect(name, record[name], list)]

    def counts(*names: str, most: int = 2**63 - 1) -> dict[str, Any]:
        return {name: expect_count(name, record[name], 0, most) for name in names}

    losses, best = reals("losses"), record["best_score"]
    return History(
        losses=losses,
        validation_scores=reals("validation_scores"),
        loss_so_far=expect_real("loss_so_far", record["loss_so_far"]),
        best_score=None if best is None else expect_real("best_score", best),
        has_converged=expect("has_converged", record["has_converged"], bool),
        **counts("seed", "steps", "turn", "seen"),
        **counts("before", "judged", "stalls", "slowdowns", most=len(losses)),
    )
