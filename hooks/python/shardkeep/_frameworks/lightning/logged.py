"""The sums behind the epoch's training metrics, which a scheduler or a callback may go by."""

from typing import Any

import torch

State = list[tuple[Any, ...]]

_SETTINGS = "fx", "name", "prog_bar", "logger", "on_step"


def read(results: Any) -> State:
    """Lightning gives a metric new tensors at each update, so none needs a copy."""
    return [
        (
            {key: getattr(one.meta, key) for key in _SETTINGS},
            one.meta.reduce_fx.__name__,
            one.meta.sync._should,
            one.value.detach(),
            getattr(one, "cumulated_batch_size", None),
        )
        for one in results.values()
        if one.is_tensor and one.meta.on_epoch and not one.has_reset
    ]


def restore(trainer: Any, saved: State) -> None:
    results, strategy = trainer.fit_loop.epoch_loop._results, trainer.strategy
    if saved:  # or the next batch would count as the epoch's first, and clear them
        trainer._logger_connector._first_loop_iter = False
    for settings, reduction, is_synced, value, count in saved:
        value = value.to(strategy.root_device)
        results.log(
            **settings,
            value=torch.zeros_like(value),
            reduce_fx=reduction,
            sync_dist=is_synced,
            sync_dist_fn=strategy.reduce,
            batch_size=1,
        )
        metric = results[f"{settings['fx']}.{settings['name']}"]
        metric.value = value
        if count is not None:
            metric.cumulated_batch_size = count.to(value.device)
        # Or Lightning would refuse a script that now logs it with other arguments.
        kind = type(metric.meta)
        metric.meta.__class__ = type(kind.__name__, (kind,), {"__ne__": lambda *_: False})
