"""A tracked model, as a framework's adapter sees it."""

import math

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from shardkeep._core.handle import Callers, Core, StrPath
from shardkeep._tracked.export.libraries import saves_as_stored
from shardkeep._unwrap.model import WholeModel
from shardkeep._unwrap.view import bare_module


class Model:
    """A tracked model, or a module in one. `Integration.model` gives it.

    Example:
        model = integration.model(wrapped)
        run_on_lowest(model.callers("save()"), lambda: model.lazy_copy().save_pretrained(path))
    """

    def __init__(self, core: Core, whole: WholeModel, module: nn.Module) -> None:
        self._core = core
        self._whole = whole
        self._bare = bare_module(module)

    @property
    def name(self) -> str:
        """That which the whole model is tracked under."""
        return self._whole.tracked.name

    @property
    def is_plain(self) -> bool:
        """Whether the bare module has whole weights under the right names, and no engine in it."""
        return is_plain(self._whole)

    @property
    def is_packed(self) -> bool:
        """Whether its weights are views of one buffer, all of which `torch.save` would write."""
        return any(engine.packs_weights for engine in self._whole.tracked.structure.engines)

    def callers(self, call: str) -> Callers:
        """As `Integration.callers`, for a call on this model."""
        return self._whole.find_callers(call)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Whole tensors under the bare names, which share no memory. From any rank or all."""
        return self._whole.private_copy(self._bare, to_run=False).state_dict()

    def lazy_copy(self) -> nn.Module:
        """A whole copy, for saving. Its weights are gathered when one of them is first read."""
        return self._whole.for_saving(self._bare, defer_all=True)

    def try_export(self, directory: StrPath, max_file_bytes: int) -> bool:
        """Writes its `state_dict()` as safetensors without ever holding it whole, if that works.

        Returns False, and writes nothing, if that has more than the weights as they are stored.
        """
        whole, tracked = self._whole, self._whole.tracked
        is_root = self._bare is tracked.structure.modules[0]
        if whole.private or not (is_root and saves_as_stored(self.name, tracked.look())):
            return False
        self._core.export(self.name, None, directory, max_file_bytes)
        return True

    def count_trainable(self) -> int:
        """The elements of the whole model's weights that require gradients."""
        shapes = {
            weight.identity(): weight.piece(key).shape
            for key, weight in self._whole.tracked.structure.weights.items()
            if weight.tensor().requires_grad
        }
        return sum(map(math.prod, shapes.values()))


def is_plain(whole: WholeModel) -> bool:
    structure = whole.tracked.structure
    return not (
        structure.sharded
        or any(engine.runs_in_modules for engine in structure.engines)
        or any(isinstance(module, OptimizedModule) for module in structure.modules[0].modules())
    )
