"""Keeps with each checkpoint what DDP needs in order to resume bit for bit."""

import logging
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from shardkeep._engines import ddp

logger = logging.getLogger("shardkeep")


class BucketOrders:
    """Has the state_dict() protocol, and is tracked under NAME once it watches a model."""

    NAME = "@buckets"

    def __init__(self) -> None:
        self._orders: dict[str, tuple[DistributedDataParallel, ddp.GradientOrder]] = {}
        self._loaded: dict[str, Any] = {}
        self._warned: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._orders)

    def watch(self, wrappers: dict[str, DistributedDataParallel]) -> None:
        """From now on, these and no others."""
        known = dict(self._orders.values())
        self._orders = {}
        for name, wrapper in wrappers.items():
            if ddp.rebuilds_buckets(wrapper):
                if wrapper not in known:
                    known[wrapper] = ddp.GradientOrder(wrapper)
                self._orders[name] = wrapper, known[wrapper]
        for wrapper, order in known.items():
            if wrapper not in wrappers.values():
                order.stop_watching()

    def after_step(self) -> None:
        for _, order in self._orders.values():
            if order.order() is not None:
                order.stop_watching()

    def state_dict(self) -> dict[str, Any]:
        for name, (_, order) in self._orders.items():
            if order.order() and name not in self._warned and (obstacle := order.obstacle()):
                self._warned.add(name)
                logger.warning(
                    "DDP's buckets for '%s' cannot be restored, because of %s, so the gradients "
                    "of a resume's first step may differ in their last bit. No action is needed "
                    "unless a resume must be exact to the bit",
                    *(name, obstacle),
                )
        return {name: order.order() for name, (_, order) in self._orders.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def restore(self) -> None:
        """Issues collectives, so it waits until the load has succeeded on every rank."""
        loaded, self._loaded = self._loaded, {}
        for name, (_, order) in self._orders.items():
            if loaded.get(name):
                order.replay(loaded[name])
