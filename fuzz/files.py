"""The campaigns over damaged files. Each must be refused with one of our errors, or else work."""

from __future__ import annotations

import difflib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

import onnxite
from fuzz import workers
from fuzz.campaign import JUDGING, Finding, Outcome
from fuzz.generate import generate
from fuzz.program import Program
from fuzz.trial import Failure, guarded, mismatch, raised
from onnxite.api import compile_with

_SEEDS_A_MODEL = 25
MAX_MEMORY = 1 << 28
AWKWARD = (0, 0, 1, -1, -1, 2, 3, -2, 5, 7, 17, 64, 2**16, 2**31 - 1, -(2**31), 2**40, 2**62)
AWKWARD += (2**63 - 1, -(2**63))


@lru_cache(maxsize=1)
def _original(number: int) -> Program:
    return generate(number)


def damaged_bytes(g: Random, content: bytes, span: int) -> bytes:
    """Only the first `span` bytes are changed, but for truncation."""
    if g.random() < 0.1:
        return content[: g.randrange(len(content))]
    data = bytearray(content)
    for _ in range(g.choice([1, 1, 1, 2, 5])):
        at, length = g.randrange(max(min(span, len(data)), 1)), g.choice([1, 2, 8, 30])
        match g.randrange(6):
            case 0:
                del data[at : at + length]
            case 1:
                data[at:at] = g.randbytes(length)
            case 2:
                data[at : at + length] = g.choice([b"\0", b"\xff"]) * length
            case _:
                data[at : at + 1] = bytes([sum(data[at : at + 1]) ^ 1 << g.randrange(8)])
    return bytes(data)


def _fields(message: Message) -> Iterator[tuple[Message, FieldDescriptor, Any]]:
    for field, value in message.ListFields():
        yield message, field, value
        if field.type == field.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _other_value(g: Random, field: FieldDescriptor, old: Any, names: list[str]) -> Any:
    if field.name == "op_type":
        return g.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    if field.type == field.TYPE_STRING:
        return g.choice(["", "{0}%s\0\n", *names])
    if field.type == field.TYPE_BYTES:
        if len(old) >= 8 and len(old) % 8 == 0 and g.random() < 0.8:  # as shapes and axes are
            at = g.randrange(len(old) // 8) * 8
            return old[:at] + g.choice(AWKWARD).to_bytes(8, "little", signed=True) + old[at + 8 :]
        return damaged_bytes(g, old or b"x", len(old))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return g.choice([0.0, -1.0, 1e38, float("inf"), float("nan")])
    if field.type in (field.TYPE_ENUM, field.TYPE_INT32) or field.name == "version":
        return g.randrange(15 if field.type == field.TYPE_ENUM else 30)
    return g.choice([*AWKWARD, old // 2, abs(old) // 2 + 1])


def _damage_field(g: Random, model: onnx.ModelProto) -> None:
    """The file still parses, so this reaches the checks of structure, types and attributes."""
    fields = list(_fields(model))
    weights = [6 if f.name in ("ints", "i", "raw_data") else 1 for _, f, _ in fields]
    message, field, value = g.choices(fields, weights)[0]
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    is_message = field.type == field.TYPE_MESSAGE
    if not field.is_repeated:
        if is_message or g.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _other_value(g, field, value, names))
        return
    at = g.randrange(len(value))
    if not is_message and g.random() < 0.7:
        value[at] = _other_value(g, field, value[at], names)
    elif g.random() < 0.5:
        del value[at]
    else:
        value.append(value[at])


def _outcome(failure: Failure | None, end: str) -> Outcome:
    return Outcome(failure, {"outcomes": {end}})


@dataclass(frozen=True)
class Models:
    patience: float = 60

    def _content(self, seed: int) -> bytes:
        g, model = Random(seed), _original(seed // _SEEDS_A_MODEL).model()
        if g.random() < 0.3:
            nodes = sum(node.ByteSize() + 2 for node in model.graph.node)
            return damaged_bytes(g, model.SerializeToString(), g.choice([nodes, model.ByteSize()]))
        for _ in range(g.choice([1, 1, 1, 2, 3])):
            _damage_field(g, model)
        return model.SerializeToString()

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        content, program = self._content(seed), _original(seed // _SEEDS_A_MODEL)
        announce(stage := "compiling")
        try:
            model = compile_with(
                content, threads=1, max_memory=MAX_MEMORY, cache=False, checked=True
            )
            announce(stage := "running")
            model.run({n: guarded(x, at_end=True) for n, x in program.feeds(0).items()}, timeout=2)
        except onnxite.OnnxiteError as error:
            is_fault = raised(error).kind == "out of bounds"
            return _outcome(raised(error) if is_fault else None, f"{type(error).__name__} {stage}")
        except Exception as error:
            return _outcome(raised(error), "foreign error")
        return _outcome(None, "ran")

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        content = self._content(seed)
        if folder is not None:
            folder.mkdir(parents=True)
            (folder / "model.onnx").write_bytes(content)
        before, after = _original(seed // _SEEDS_A_MODEL).model(), onnx.load_from_string(content)
        texts = ([line.strip()[:120] for line in str(m).splitlines()] for m in (before, after))
        return Finding(
            failure, " ".join(list(difflib.unified_diff(*texts, n=4, lineterm=""))[2:60])
        )


@lru_cache(maxsize=1)
def _saved(number: int) -> tuple[bytes, int]:
    """An artifact, and how much of it is not weights."""
    model = onnxite.compile(_original(number).model(), cache=False)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.oxt")
        return path.read_bytes(), path.stat().st_size - model._program.weights.size


@dataclass(frozen=True)
class Artifacts:
    """One that loads with its weights verified must still give the right answers."""

    patience: float = 60

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        number, g = seed // (8 * _SEEDS_A_MODEL), Random(seed)
        program = _original(number)
        announce("loading")
        with tempfile.TemporaryDirectory() as folder:
            try:
                content, code = _saved(number)
                span = g.choice([64, 2048, code, len(content)])
                (path := Path(folder) / "model.oxt").write_bytes(damaged_bytes(g, content, span))
                got = onnxite.load(path, threads=1, verify=True).run(program.feeds(0))
            except onnxite.OnnxiteError as error:
                return _outcome(None, type(error).__name__)
            except Exception as error:
                return _outcome(raised(error), "foreign error")
        wrong = "".join(mismatch(x, program.values[name], 0) for name, x in got.items())
        return _outcome(Failure("wrong answer", wrong) if wrong else None, "ran")

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        return Finding(failure)
