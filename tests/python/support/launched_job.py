"""A job for real launchers. Its third step takes $STEP_SECONDS, and it ends after $LAST_STEP."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep

model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.zero_()
if "MASTER_PORT" in os.environ and "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
with shardkeep.Keeper({"checkpoint": {"save_on_signal": True}}) as keeper:
    keeper.track(model=model, optimizer=optimizer)
    for step in range(keeper.load(), int(os.environ.get("LAST_STEP", "1000"))):
        if step == 2:
            Path("in-long-step").touch()
            time.sleep(float(os.environ["STEP_SECONDS"]))
        optimizer.zero_grad()
        (-model(torch.ones(1)).sum()).backward()
        optimizer.step()
        keeper.mark()
    keeper.save("final")
