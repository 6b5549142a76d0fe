"""Functions in state. A resumed object keeps its own, unless training had put another there.

A checkpoint must not choose what the script calls next, so that other must be the script's own, a
mathematical one, or one that the script has declared safe.
"""

import contextlib
import functools
import importlib
import logging
import types
from typing import Any

import torch

from shardkeep._tree import instances
from shardkeep.errors import MismatchError

logger = logging.getLogger("shardkeep")

_PLAIN = (bool, int, float, str, type(None))
_FUNCTIONS = types.FunctionType, types.MethodType, types.BuiltinFunctionType, staticmethod


def is_code(value: Any) -> bool:
    """Such a thing has no state. NumPy's functions, and cached ones, are known by their names."""
    if isinstance(value, (*_FUNCTIONS, type, logging.Logger)):
        return True
    return callable(value) and (getattr(value, "__dict__", 0) == {} or name_of(value) is not None)


def name_of(code: Any) -> str | None:
    """None for one that pickle could not find either, such as a lambda."""
    module, own, path = (getattr(code, f"__{key}__", "") for key in ("module", "name", "qualname"))
    names = f"torch.nn.functional:{own}", f"{module}:{path}", f"torch:{own}"
    return next((name for name in names if own and instances.look_up(name) is code), None)


def settings_of(code: Any, *, any_arguments: bool = False) -> list[Any] | None:
    """The function and the arguments of a partial, if those are plain."""
    if type(code) is not functools.partial:
        return None
    are_plain = all(type(one) in _PLAIN for one in (*code.args, *code.keywords.values()))
    return [code.func, code.args, code.keywords] if are_plain or any_arguments else None


def choose(name: str | None, live: Any, warns: bool) -> Any:
    # The same file may be __main__ in one job, and imported in another.
    if name is None or name.partition(":")[2] == (name_of(live) or "").partition(":")[2]:
        return live
    found = instances.look_up(name)
    if callable(found) and name == name_of(found) and _may_be_chosen(name):
        return found
    if warns:
        logger.warning(
            "the saved state had the function %s where this job has %r. A load restores a "
            "library's function only if you allow it, so if training had changed it, call "
            "torch.serialization.add_safe_globals([...]) with it before the load",
            *(name, live),
        )
    return live


def find_named(name: str, is_trusted: bool) -> Any:
    """A function or a class for which there is no live one."""
    if is_trusted:
        with contextlib.suppress(ImportError):
            importlib.import_module(name.partition(":")[0])
    found = instances.look_up(name)
    if found is None:
        raise MismatchError(f"the checkpoint has a {name}; import that class before the load")
    is_harmless = isinstance(found, type) and instances.can_be_made(found, None)
    if not (is_trusted or is_harmless or (name == name_of(found) and _may_be_chosen(name))):
        raise MismatchError(
            f"the checkpoint names {name}, which could run any code. If you trust it, pass "
            "weights_only=False"
        )
    return found


def _may_be_chosen(name: str) -> bool:
    module, _, own = name.partition(":")
    is_operator = module == "torch" and hasattr(torch.ops.aten, own) and own != "from_file"
    if is_operator or module in ("torch.nn.functional", "math") or instances.is_scripts_own(module):
        return True
    found = instances.look_up(name)
    return any(one is found for one in torch.serialization.get_safe_globals())
