"""The text of one LLVM function: its types, values and nested blocks.

No name from a model reaches this text: values and labels are numbered.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxite.dtypes import DType, bool_, float32, float64
from onnxite.loops.ir import STACK_ALIGNMENT
from onnxite.symbolic import Const, Expr
from onnxite.target import Target


def scalar_type(dtype: DType) -> str:
    """Narrow floats are only ever moved, so they are integers here."""
    named = {bool_: "i1", float32: "float", float64: "double"}
    return named.get(dtype) or f"i{8 * dtype.itemsize}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """How an intrinsic's name spells the type."""
    name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return name if lanes == 1 else f"v{lanes}{name}"


class Value(NamedTuple):
    text: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def literal(text: str | int, element: str, lanes: int = 1) -> Value:
    return Value(str(text) if lanes == 1 else f"splat ({element} {text})", element, lanes)


def constant(node: Const, lanes: int) -> Value:
    element = scalar_type(node.dtype)
    if element in ("float", "double"):
        return literal(f"0x{struct.pack('>d', node.value).hex()}", element, lanes)
    if node.dtype.is_narrow:
        bits = np.array(node.value, node.dtype.numpy).tobytes()
        return literal(int.from_bytes(bits, "little"), element, lanes)
    return literal(int(node.value), element, lanes)


@dataclass
class Scope:
    """A block of the source. Its lines join its parent's when it closes, so that an invariant
    can still be added to the parent, ahead of the block.
    """

    is_loop: bool
    lines: list[str] = field(default_factory=list)
    values: dict[tuple[Expr, int], Value] = field(default_factory=dict)


class Writer:
    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.scopes = [Scope(is_loop=False)]
        self.lines = self.scopes[0].lines  # where instructions go
        self.prologue: list[str] = []
        self._declarations = declarations
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return Value(name, element, lanes)

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def alloca(self, of: str) -> str:
        name = self.fresh()
        self.prologue.append(f"  {name} = alloca {of}, align {STACK_ALIGNMENT}")
        return name

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        element = "i1" if "cmp" in opcode else a.element
        return self.emit(f"{opcode} {a}, {b.text}", element, a.lanes)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def convert(self, opcode: str, x: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or x.lanes
        return self.emit(f"{opcode} {x} to {vector_of(element, lanes)}", element, lanes)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        instruction = f"shufflevector {a}, {b}, <{len(picks)} x i32> <{mask}>"
        return self.emit(instruction, a.element, len(picks))

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        vector = vector_of(x.element, lanes)
        one = self.emit(f"insertelement {vector} poison, {x}, i32 0", x.element, lanes)
        instruction = f"shufflevector {one}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(instruction, x.element, lanes)

    def extract(self, x: Value, position: int) -> Value:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {position}", x.element)

    def declare(self, name: str, result: str, parameters: list[str]) -> str:
        """A function from outside the module, as a call spells it."""
        self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"
        return f"@{name}"

    def call(self, name: str, args: list[Value], element: str, lanes: int = 1) -> Value:
        """Call an intrinsic or a function of C's math library, whose types are its operands'."""
        result = vector_of(element, lanes)
        function = self.declare(name, result, [arg.type for arg in args])
        instruction = f"call {result} {function}({', '.join(map(str, args))})"
        if element == "void":
            self.do(instruction)
            return Value("", element)
        return self.emit(instruction, element, lanes)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic that is overloaded on the type of its first operand and result."""
        _, element, lanes = args[0]
        return self.call(f"llvm.{name}.{suffix(element, lanes)}", list(args), element, lanes)
