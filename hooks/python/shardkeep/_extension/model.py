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
        """As `Integration.callers`, for a call on this model.

        Args:
            call: The name of the call, which tells it from others and appears in errors.

        Example:
            run_on_lowest(model.callers("save()"), write)
        """
        return self._whole.find_callers(call)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Whole tensors under the bare names, which share no memory. From any rank or all.

        Example:
            torch.save(model.state_dict(), "weights.pt")
        """
        return self._whole.private_copy(self._bare, to_run=False).state_dict()

    def lazy_copy(self) -> nn.Module:
        """A whole copy, for saving. Its weights are gathered when one of them is first read.

        Example:
            model.lazy_copy().save_pretrained("final")
        """
        return self._whole.for_saving(self._bare, defer_all=True)

    def try_export(self, directory: StrPath, max_file_bytes: int) -> bool:
        """Writes its `state_dict()` as safetensors without ever holding it whole, if that works.

        Args:
            directory: The folder.
            max_file_bytes: A new file starts at this size.

        Returns:
            False, with nothing written, if that has more than the weights as they are stored.

        Example:
            if not model.try_export("final", 5 << 30):
                torch.save(model.state_dict(), "weights.pt")
        """
        whole, tracked = self._whole, self._whole.tracked
        is_root = self._bare is tracked.structure.modules[0]
        if whole.private or not (is_root and saves_as_stored(self.name, tracked.look())):
            return False
        self._core.export(self.name, None, directory, max_file_bytes)
        return True

    def count_trainable(self) -> int:
        """The elements of the whole model's weights that require gradients.

        Example:
            print(f"{model.count_trainable():,} trainable parameters")
        """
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
