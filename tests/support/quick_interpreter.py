"""Spares Triton's interpreter work that changes no result, and takes half of its time."""

import dataclasses

from triton.runtime import interpreter


def quicken():
    # It repeats each integer sum in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps the language for its own at every call. Once for each module in a launch is enough.
    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if function.__module__ in swapped:
            return None
        swapped.add(function.__module__)
        return swap(function)

    def launch_afresh(executor, *args, **kwargs):
        swapped.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = swap_once, launch_afresh
