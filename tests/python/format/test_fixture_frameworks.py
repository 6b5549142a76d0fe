"""An Accelerate job's checkpoints of every format so far still resume, export and merge.

Running this file writes one in the current format, to the directory that it is given.
"""

import sys
from pathlib import Path

import peft
import pytest
from accelerate.utils import set_seed
from safetensors.torch import load_file
from torch.utils import data

from ages import since
from architectures import tiny_mixtral
from frameworks import Script, language_loss
from ranks import manifest_of, report, run
from training import assert_near, seeded

FIXTURES = {n: Path(__file__).parents[2] / f"fixtures/format-{n}-accelerate" for n in (1, 2)}
SAVED_AT = 3

pytestmark = since("transformers", "5", "Mixtral with joined experts, which the fixtures hold")


def with_lora():
    base = seeded(tiny_mixtral)
    return peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["q_proj"]))


class Job:
    """Its first model is left out but for the adapter, and its second is stored whole."""

    def __init__(self, seed):
        self.script = Script("ddp", with_lora, language_loss, seed=seed)
        self.accelerator = self.script.accelerator
        set_seed(seed)
        self.loader = self.accelerator.prepare(data.DataLoader(range(24), 2, shuffle=True))
        self.accelerator.prepare_model(seeded(tiny_mixtral, seed), evaluation_mode=True)
        self.accelerator.register_save_state_pre_hook(lambda models, weights, _: weights.pop(0))

    def finish_epoch(self, folder=None):
        seen = []
        for batch in self.loader:
            seen.append((batch.tolist(), self.script.step()))
            if folder and self.script.steps == SAVED_AT:
                self.accelerator.save_state(folder)
        return seen


@pytest.mark.parametrize("number", FIXTURES)
def test_a_format_resumes_within_its_epoch(number):
    def resumed(rank):
        job = Job(1)
        job.accelerator.load_state(FIXTURES[number])
        job.script.steps = SAVED_AT
        return job.finish_epoch()

    assert manifest_of(FIXTURES[number])["version"] == number
    expected = run(2, lambda rank: Job(0).finish_epoch()[SAVED_AT:])
    assert run(2, resumed) == [[(b, pytest.approx(loss)) for b, loss in seen] for seen in expected]


@pytest.mark.parametrize("number", FIXTURES)
def test_a_format_is_exported(number):
    model = seeded(tiny_mixtral)
    model.save_pretrained("stock")
    report("export", FIXTURES[number], "out", "--object", "model_1")
    # Format 1 has no record of what save_pretrained() converts.
    expected = load_file("stock/model.safetensors") if number > 1 else model.state_dict()
    assert_near(load_file("out/model.safetensors"), expected)


@pytest.mark.variant
@pytest.mark.parametrize("number", FIXTURES)
def test_a_format_is_merged(number):
    seeded(tiny_mixtral).save_pretrained("base")
    report("export", FIXTURES[number], "adapter")
    report("export", FIXTURES[number], "out", "--merge-adapter", "--base", "base")
    merged = peft.PeftModel.from_pretrained(seeded(tiny_mixtral), "adapter").merge_and_unload()
    merged.save_pretrained("stock")
    assert_near(*(load_file(f"{folder}/model.safetensors") for folder in ("out", "stock")))


if __name__ == "__main__":
    run(2, lambda rank: Job(0).finish_epoch(sys.argv[1]))
