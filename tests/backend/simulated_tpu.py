"""Runs the program that a TPU would be given on a CPU, with a TPU's errors written into it."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.extend.mlir
import numpy as np
from jax import lax
from jaxlib.mlir.dialects import stablehlo

# The largest float32 errors of TPU v2 to v5e in last places, from JAX's page "Numerical accuracy".
# With the highest accuracy, exp and expm1 are listed as no worse than a CPU's, and get no more.
LAST_PLACES = {
    "exponential": 116,
    "exponential_minus_one": 1772,
    "log": 4031,
    "log_plus_one": 4034,
    "divide": 198,
}
# Each fault has a row for each operation: the shares of its error that are constant and erratic.
ERRATIC = np.float32([[0, 1]] * len(LAST_PLACES))
SYSTEMATIC = [
    np.float32([[sign, 0] for sign in (of_exp, of_exp, of_log, of_log, of_division)])
    for of_exp, of_log, of_division in itertools.product([1, -1], repeat=3)
]
FAULTS = [ERRATIC, *SYSTEMATIC]

_FAULT_TYPE = f"tensor<{len(LAST_PLACES)}x2xf32>"
_OPERATION = re.compile(  # A request for accuracy would stand in braces.
    rf"(%\w+) = (stablehlo\.({'|'.join(LAST_PLACES)}) [^{{\n]*: (tensor<((?:\d+x)*)f32>))"
)


def simulate(function, *arguments, platform="tpu"):
    """A list of ``function(*arguments)`` under each fault, all from one compilation."""
    with_fault = jax.jit(lambda fault, *rest: function(*rest), keep_unused=True)
    exported = jax.export.export(with_fault, platforms=[platform])(ERRATIC, *arguments)
    text = _with_errors(exported.mlir_module())
    program = jax.extend.mlir.serialize_portable_artifact(text, stablehlo.get_current_version())
    run = jax.jit(
        dataclasses.replace(exported, mlir_module_serialized=program, platforms=("cpu",)).call
    )
    with jax.default_device(jax.devices("cpu")[0]):
        return [jax.tree.map(np.asarray, run(fault, *arguments)) for fault in FAULTS]


def _with_errors(text):
    """Passes each inaccurate result through a `_spoiler`, with main's first argument."""
    spoilers = {}

    def spoil(match):
        result, operation, name, kind, sizes = match.groups()
        callee, exact = f"@spoil_{name}_{sizes}", f"%exact_{result[1:]}"
        body = _spoiler(name, tuple(map(int, sizes.split("x")[:-1])))
        spoilers[callee] = body.replace("public @main", f"private {callee}")
        call = f"func.call {callee}(%fault, {exact}) : ({_FAULT_TYPE}, {kind}) -> {kind}"
        return f"{exact} = {operation}\n{result} = {call}"

    head, *functions = re.split(r"(?=func\.func )", _OPERATION.sub(spoil, text))
    functions = {re.search(r"(@\S+?)\(", x)[1]: x for x in functions}
    functions["@main"] = re.sub(r"%arg0\b", "%fault", functions["@main"])
    # Only the functions that need the fault take it: a reducer may use nothing from outside.
    while lacking := [k for k, x in functions.items() if "%fault" in x and "%fault:" not in x]:
        for name in lacking:
            functions[name] = functions[name].replace("(", f"(%fault: {_FAULT_TYPE}, ", 1)
            call, passing = rf"(call {name}\()(.*? : \()", rf"\1%fault, \2{_FAULT_TYPE}, "
            functions = {k: re.sub(call, passing, x) for k, x in functions.items()}
    return "".join([head, *spoilers.values(), *functions.values()]).replace(", )", ")")


@functools.cache
def _spoiler(name, shape):
    def spoil(fault, exact):
        constant, erratic = fault[list(LAST_PLACES).index(name)]
        scrambled = lax.bitcast_convert_type(exact, np.int32) * np.int32(-1640531535)
        share = constant + erratic * scrambled.astype(np.float32) * 2.0**-31
        return exact * (1 + share * LAST_PLACES[name] * np.finfo(np.float32).eps)

    text = jax.jit(spoil).lower(ERRATIC, jax.ShapeDtypeStruct(shape, np.float32)).as_text()
    return text[text.index("func.func") : text.rindex("}")]
