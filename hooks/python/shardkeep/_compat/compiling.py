"""Keeps torch.compile out of Shardkeep's hooks."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

from shardkeep._compat import older_names, older_torch
from shardkeep._compat.internals import require

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """As torch.compiler.disable, whose wrapper would take longer than the function."""
    if older_names.has("skipped calls"):
        require("skipped calls")
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        function = older_torch.with_compiler_off(function)
    vars(function)["_torchdynamo_disable"] = True  # or a compiled caller would inline it
    return function
