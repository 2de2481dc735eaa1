"""Spares Triton's interpreter work that changes no result, and takes most of its time.

An operation of the language checks and promotes types, and then has a builder do the arithmetic. Only the
second part depends on what tensors hold. So the builder's calls are noted once, and then repeated.
"""

import dataclasses
import functools

import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

BUILDER, SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
# With the operators of tensors, these touch data through the builder alone, and only that of their arguments.
REPEATABLE = {"load", "store", "where", "to", "cast", "arange", "full", "dot", "maximum", "minimum"}
REPEATABLE |= {"exp", "exp2", "abs", "fma", "reshape", "trans", "broadcast_to", "expand_dims"}


class Recording:
    """Stands in for the builder. Values are known by their places in one list, the inputs first."""

    def __init__(self, inputs):
        self.values, self.calls = list(inputs), []
        self.varying = {id(handle): place for place, handle in enumerate(inputs)}
        self.constant = {}
        self.is_whole = len(self.varying) == len(inputs)  # in x * x, the two cannot be told apart

    def __getattr__(self, name):
        member = getattr(BUILDER, name)
        return functools.partial(self._call, member) if callable(member) else member

    def _call(self, method, *args):
        result = method(*args)
        if any(id(arg) in self.varying for arg in args):
            self.calls.append((method, [self.place(arg) for arg in args], len(self.values)))
            if isinstance(result, TensorHandle):
                self.varying[id(result)] = len(self.values)
            self.values.append(result)
        else:
            self.is_whole &= all(map(self._is_constant, args))
            self.constant[id(result)] = result
        return result

    def _is_constant(self, value):
        return not isinstance(value, TensorHandle) or id(value) in self.constant

    def place(self, value):
        if id(value) in self.varying:
            return self.varying[id(value)]
        self.is_whole &= self._is_constant(value)
        self.values.append(value)
        return len(self.values) - 1

    def repeater(self, result):
        """What gives the result for other inputs of the same types, or None if the recording cannot tell."""
        calls, last, fields = self.calls, self.place(result.handle), vars(result) | {"handle": None}
        constants = [None if id(value) in self.varying else value for value in self.values]

        def repeat(inputs):
            values = inputs + constants[len(inputs) :]
            for method, places, to in calls:
                values[to] = method(*[values[place] for place in places])
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = {**fields, "handle": values[last]}
            return tensor

        return repeat if self.is_whole else None


def repeating(operation):
    repeaters = {}

    def run(*args, _semantic=None, **kwargs):
        if SEMANTIC.builder is not BUILDER:  # within an operation that is being recorded
            return operation(*args, **kwargs, _semantic=SEMANTIC)
        inputs, signature = [], [*kwargs]
        for arg in (*args, *kwargs.values()):
            if type(arg) is tl.tensor:
                inputs.append(arg.handle)
                signature.append(arg.type.name)
            else:
                signature.append(repr(arg))
        if repeat := repeaters.get(key := tuple(signature)):
            return repeat(inputs)
        SEMANTIC.builder = recording = Recording(inputs)
        try:
            result = operation(*args, **kwargs, _semantic=SEMANTIC)
        finally:
            SEMANTIC.builder = BUILDER
        if type(result) is tl.tensor:
            repeaters[key] = recording.repeater(result)
        return result

    return run


def watching(is_true):
    """An operation that branches on what an input holds cannot be repeated. Larger tensors count as true."""

    def run(tensor):
        if (recording := SEMANTIC.builder) is not BUILDER and tensor.handle.data.size == 1:
            recording.is_whole &= id(tensor.handle) not in recording.varying
        return is_true(tensor)

    return run


@functools.cache
def quicken():
    if not triton.__version__.startswith("3.7."):  # what follows depends on its internals
        return

    # It repeats each integer sum in 64 bits, for an assertion that only its debug mode makes.
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=BUILDER.options.debug)

    # It builds a table of types for every look-up.
    look_up, numpy_types = interpreter._get_np_dtype, {}

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = look_up(type)
        return numpy_types[type.name]

    # It swaps the language for its own at every call. This process compiles nothing, so once is enough.
    swap_language, swap_operation, swapped = interpreter._patch_lang, interpreter._patch_attr, set()

    def swap_for_good(function):
        if function.__module__ not in swapped:
            swap_language(function)
            tl.tensor.__bool__ = watching(tl.tensor.__bool__)
            swapped.add(function.__module__)
        return interpreter._LangPatchScope()  # with nothing to undo

    def swap_for_repeating(owner, name, operation, builder, scope):
        if name in REPEATABLE or (owner is tl.tensor and name.startswith("__")):
            scope.set_attr(owner, name, repeating(operation))
        else:
            swap_operation(owner, name, operation, builder, scope)

    interpreter._get_np_dtype = numpy_type
    interpreter._patch_lang, interpreter._patch_attr = swap_for_good, swap_for_repeating

    # It brings a launch's tensors to the host and back, and they are there already.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *arguments: None
