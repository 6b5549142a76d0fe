"""Acts on another library once the script has imported it.

Importing it early would be slow, and would fix settings that a script sets in its first lines.
"""

import importlib.abc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]

_actions: dict[str, Action] = {}  # by the module's name


def when_imported(name: str, action: Action) -> None:
    if name in sys.modules:
        return action(sys.modules[name])
    _actions[name] = action
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    return None


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                _actions[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
