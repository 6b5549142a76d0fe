"""What `self.log` has for the end of the epoch, which a scheduler or a callback may go by."""

from typing import Any

import torch

State = list[dict[str, Any]]

_SETTINGS = "fx", "name", "prog_bar", "logger", "on_step"


def read(results: Any, metrics: dict[str, Any]) -> State:
    """Lightning gives a sum new tensors at each update, so none needs a copy."""
    names = {id(one): name for name, one in metrics.items()}
    return [
        {
            "settings": {key: getattr(one.meta, key) for key in _SETTINGS},
            "reduction": one.meta.reduce_fx.__name__,
            "is_synced": one.meta.sync._should,
            "value": one.value.detach() if one.is_tensor else names.get(id(one.value)),
            "count": getattr(one, "cumulated_batch_size", None),
        }
        for one in results.values()
        if one.meta.on_epoch and not one.has_reset
    ]


def restore(trainer: Any, saved: State, metrics: dict[str, Any], is_own: bool) -> None:
    """Unless they are this rank's own, another has those sums, and they must not count twice."""
    results, strategy = trainer.fit_loop.epoch_loop._results, trainer.strategy
    results.clear()
    if saved:  # or the next batch would count as the epoch's first, and clear them
        trainer._logger_connector._first_loop_iter = False
    for one in saved:
        settings, is_sum = one["settings"], torch.is_tensor(one["value"])
        value = one["value"].to(strategy.root_device) if is_sum else metrics.get(one["value"])
        if value is None:
            continue
        results.log(
            **settings,
            value=torch.zeros_like(value) if is_sum else value,
            reduce_fx=one["reduction"],
            sync_dist=one["is_synced"],
            sync_dist_fn=strategy.reduce,
            batch_size=1,
        )
        entry = results[f"{settings['fx']}.{settings['name']}"]
        share = is_own or not one["is_synced"] or one["reduction"] not in ("mean", "sum")
        if is_sum:
            entry.value = value * share
        if one["count"] is not None:
            entry.cumulated_batch_size = one["count"].to(value.device) * share
        # Or Lightning would refuse a script that now logs it with other arguments.
        kind = type(entry.meta)
        entry.meta.__class__ = type(kind.__name__, (kind,), {"__ne__": lambda *_: False})
