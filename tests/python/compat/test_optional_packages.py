"""Each adapter works with its own framework alone, though the tests' environment has them all."""

import sys

import pytest

from native import output_of

OPTIONAL = "accelerate bitsandbytes datasets deepspeed diffusers peft torchdata transformers trl"

LOOP = """
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
with shardkeep.Keeper() as keeper:
    keeper.track(model=model, optimizer=optimizer)
    optimizer.step()
    keeper.save("saved").wait()
    keeper.load("saved")
    keeper.export("model", "exported")
"""
ACCELERATE = """
from shardkeep.accelerate import Accelerator
accelerator, model = Accelerator(), torch.nn.Linear(2, 2)
loader = torch.utils.data.DataLoader(torch.ones(4, 2))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    optimizer.step()
"""
SAVE = """
accelerator.load_state(accelerator.save_state("saved"))
accelerator.save_model(model, "exported")
"""
EMA = """
from shardkeep.diffusers import EMAModel
accelerator.register_for_checkpointing(EMAModel(model.parameters()))
"""
TRAINER = """
import transformers
from shardkeep.transformers import Trainer
for steps in (1, 2):
    config = transformers.GPT2Config(vocab_size=2, n_embd=12, n_layer=1)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments("run", max_steps=steps, use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": [0, 1], "labels": [0, 1]}])
    trainer.train(steps == 2)
trainer.save_model("exported")
"""


@pytest.mark.parametrize(
    ("installed", "script"),
    [
        pytest.param("", LOOP, id="torch"),
        pytest.param("accelerate", ACCELERATE + SAVE, id="accelerate"),
        pytest.param("accelerate diffusers", ACCELERATE + EMA + SAVE, id="diffusers"),
        pytest.param("accelerate transformers", TRAINER, id="transformers"),
    ],
)
def test_a_save_a_resume_and_an_export(installed, script, tmp_path):
    absent = sorted(set(OPTIONAL.split()) - set(installed.split()))
    start = f"import sys; sys.modules.update(dict.fromkeys({absent})); import shardkeep, torch"
    output_of(sys.executable, "-c", start + script)
    assert (tmp_path / "exported/model.safetensors").exists()
