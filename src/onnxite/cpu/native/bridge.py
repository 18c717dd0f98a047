"""The native half of a call from Python: NumPy arrays in, NumPy arrays out, the GIL released."""

from __future__ import annotations

from onnxite.dtypes import int32, int64
from onnxite.loops import Buffer, Builder, address_of
from onnxite.loops.externs import INT, INT64, POINTER, SIZE, VOID, Prototype
from onnxite.lowering.records import (
    call_runtime,
    enter_float_mode,
    field,
    slot_record,
    words,
)
from onnxite.runtime.abi import Call, Context, Slot, Status, Table
from onnxite.symbolic import Dim, Expr, all_of, as_index, equal

CPYTHON = {
    "PyCapsule_GetPointer": Prototype(POINTER, (POINTER, POINTER)),
    "PyCapsule_New": Prototype(POINTER, (POINTER, POINTER, POINTER)),
    "PyErr_CheckSignals": Prototype(INT, ()),
    "PyEval_RestoreThread": Prototype(VOID, (POINTER,)),
    "PyEval_SaveThread": Prototype(POINTER, ()),
    "PyGILState_Ensure": Prototype(INT, ()),
    "PyGILState_Release": Prototype(VOID, (INT,)),
    "PyLong_AsLongLong": Prototype(INT64, (POINTER,)),
    "PyLong_FromLongLong": Prototype(POINTER, (INT64,)),
    "PyObject_Vectorcall": Prototype(POINTER, (POINTER, POINTER, SIZE, POINTER)),
    "PyThread_get_thread_ident": Prototype(SIZE, ()),
    "PyTuple_GetItem": Prototype(POINTER, (POINTER, SIZE)),
    "PyTuple_New": Prototype(POINTER, (SIZE,)),
    "PyTuple_SetItem": Prototype(INT, (POINTER, SIZE, POINTER)),
    "PyTuple_Size": Prototype(SIZE, (POINTER,)),
    "Py_DecRef": Prototype(VOID, (POINTER,)),
    "Py_IncRef": Prototype(VOID, (POINTER,)),
}

# Positions in NumPy's table of C functions, and in an array after its object header. Both are
# part of NumPy's binary interface.
_ARRAY_TYPE, _NEW_FROM_DESCR, _SET_BASE = 2, 94, 282
_NUMPY = {
    _NEW_FROM_DESCR: Prototype(
        POINTER, (POINTER, POINTER, INT, POINTER, POINTER, POINTER, INT, POINTER)
    ),
    _SET_BASE: Prototype(INT, (POINTER, POINTER)),
}
_DATA, _RANK, _DIMENSIONS, _DESCR, _FLAGS = 0, 1, 2, 5, 6
_TYPE_OF_OBJECT = -1
_DENSE_AND_ALIGNED, _WRITEABLE = 0x101, 0x400
_SIGNAL_NANOSECONDS = 50_000_000  # between looks at Python's signals, each of which takes the GIL


def free_block(b: Builder, capsule: Expr) -> None:
    b.call("deallocate", b.call("PyCapsule_GetPointer", capsule, 0), 0)


# The next two leave a Python exception pending, so that it surfaces when the bridge returns. A
# ctypes callback would swallow it, and a KeyboardInterrupt can arise outside any `try`.
# Both put the run's floating-point mode back, since the Python that they call may change it.


def host(
    b: Builder, context: Expr, operator: Expr, inputs: Expr, slots: Expr, shapes: Expr
) -> None:
    gil = b.call("PyGILState_Ensure")
    status = b.variable(int(Status.HOST_FAILED), "status")
    numbers = [b.call("PyLong_FromLongLong", word) for word in (operator, inputs, slots, shapes)]
    with b.when(all_of(~equal(number, 0) for number in numbers)):
        arguments = b.stack(int64, len(numbers), "arguments")
        for position, number in enumerate(numbers):
            b.store(arguments, position, number)
        callback = field(context, Context.HOST_DATA)
        result = b.call("PyObject_Vectorcall", callback, arguments.address, len(numbers), 0)
        with b.when(~equal(result, 0)):
            b.assign(status, b.call("PyLong_AsLongLong", result))
            b.call("Py_DecRef", result)
    for number in numbers:
        b.call("Py_DecRef", number)
    b.call("PyGILState_Release", gil)
    enter_float_mode(b, context)
    b.return_if(True, status)


def poll(b: Builder, context: Expr) -> None:
    now = call_runtime(b, context, Table.CLOCK)
    deadline, polled = (b.let(field(context, name)) for name in (Context.DEADLINE, Context.POLLED))
    b.return_if((deadline > 0) & (now > deadline), 1)
    b.return_if((polled > 0) & (now - polled < _SIGNAL_NANOSECONDS), 0)
    b.store(words(context), Context.POLLED, now)
    b.return_if(equal(polled, 0), 0)
    apart = b.call("PyThread_get_thread_ident") - field(context, Context.SIGNALLED)
    b.return_if(~equal(apart % 2**32, 0), 0)  # a `long` may have no more bits
    gil = b.call("PyGILState_Ensure")
    raised = b.call("PyErr_CheckSignals")
    b.call("PyGILState_Release", gil)
    enter_float_mode(b, context)
    b.return_if(~equal(raised, 0), 1)


def _fail_if(b: Builder, condition: Expr, status: int | Expr) -> None:
    with b.when(condition):
        b.return_if(True, b.call("PyLong_FromLongLong", status))


def bridge(b: Builder, call: Expr, arrays: Expr) -> None:
    entry, context, numpy, header, input_count, output_count, inputs, shapes = (
        b.let(field(call, name)) for name in list(Call)[: Call.TYPES]
    )

    def call_numpy(function: int, *args: Dim) -> Expr:
        return b.call(field(numpy, function), *args, prototype=_NUMPY[function])

    def expected(port: Expr) -> tuple[Expr, Expr]:
        return field(call, port * 2 + Call.TYPES), field(call, port * 2 + Call.TYPES + 1)

    _fail_if(b, ~equal(b.call("PyTuple_Size", arrays), input_count), Status.NEEDS_CONVERSION)
    with b.loop(input_count) as i:
        array = b.let(b.call("PyTuple_GetItem", arrays, i) + header)
        is_array = equal(field(array, _TYPE_OF_OBJECT), field(numpy, _ARRAY_TYPE))
        _fail_if(b, ~is_array, Status.NEEDS_CONVERSION)
        halves, (descr, rank) = Buffer(array, int32), expected(i)
        fits = equal(field(array, _DESCR), descr) & equal(as_index(halves[2 * _RANK]), rank)
        fits &= equal(halves[2 * _FLAGS] & _DENSE_AND_ALIGNED, _DENSE_AND_ALIGNED)
        _fail_if(b, ~fits, Status.NEEDS_CONVERSION)
        b.store(words(inputs), 2 * i, field(array, _DATA))
        b.store(words(inputs), 2 * i + 1, field(array, _DIMENSIONS))

    b.store(words(context), Context.POLLED, 0)
    thread = b.call("PyEval_SaveThread")
    status = b.call(entry, context, inputs, shapes)
    b.call("PyEval_RestoreThread", thread)
    _fail_if(b, ~equal(status, 0), status)

    results = b.call("PyTuple_New", output_count)
    b.return_if(equal(results, 0), 0)
    position = b.variable(0, "position")
    with b.loop(output_count) as i:
        (descr, rank), slot = expected(input_count + i), slot_record(context, i)
        block = b.let(slot[Slot.ADDRESS])
        b.call("Py_IncRef", descr)
        dimensions = words(shapes).address_of(position)
        described = (field(numpy, _ARRAY_TYPE), descr, rank, dimensions, 0)
        array = call_numpy(_NEW_FROM_DESCR, *described, block, _WRITEABLE, 0)
        b.call("PyTuple_SetItem", results, i, array)
        owner = b.variable(0, "owner")
        with b.when(~equal(array, 0)):
            b.assign(owner, b.call("PyCapsule_New", block, 0, address_of("free_block")))
        with b.when(equal(owner, 0)):  # Python has an exception ready
            b.call("Py_DecRef", results)
            b.return_if(True, 0)
        call_numpy(_SET_BASE, array, owner)
        b.store(
            words(context), Context.MEMORY, field(context, Context.MEMORY) - slot[Slot.CAPACITY]
        )
        b.store(slot, Slot.ADDRESS, 0)
        b.store(slot, Slot.CAPACITY, 0)
        b.assign(position, position + rank)
    b.return_if(True, results)
