"""The names under which `jax.export` stores results and states. Stored programs rely on them."""

from typing import TypeVar

import jax

T = TypeVar("T")


def exportable(kind: type[T]) -> type[T]:
    """Registers a named tuple under its public name, such as ``jsoftmin.rl.Solution``."""
    name = f"{kind.__module__.split('._')[0]}.{kind.__name__}"
    return jax.export.register_namedtuple_serialization(kind, serialized_name=name)
