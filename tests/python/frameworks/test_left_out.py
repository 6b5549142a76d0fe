"""Frozen weights and reference models, which a checkpoint leaves out only while they stay."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardkeep
from frameworks import Script, language_loss
from ranks import error_of, logged, manifest_of, report, run
from shardkeep.transformers import Trainer
from trainers import ROWS, losses_of, make_trainer, untied_gpt
from training import assert_same, local, seeded

BASE = "base_model.model.transformer.h.1.mlp.c_fc.weight"


def with_lora(edit=lambda base: None):
    base = seeded(untied_gpt)
    with torch.no_grad():
        edit(base)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


def with_hook(kind, edit=lambda base: None):
    script = Script(kind, lambda: with_lora(edit), language_loss, units=("GPT2Block",))
    script.accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.pop())
    return script


def save_one_step(kind):
    def rank_main(rank):
        script = with_hook(kind)
        script.step()
        if rank == 0:
            script.accelerator.save_state("saved")
        script.accelerator.end_training()

    run(2, rank_main)
    assert f"model/{BASE}" not in shardkeep.read("saved")


def one_element(base):
    base.transformer.h[1].mlp.c_fc.weight[1, 1] += 1


def two_rows_swapped(base):
    weight = base.transformer.h[1].mlp.c_fc.weight
    weight[[0, 1], 1:3] = weight[[1, 0], 1:3]


def every_element(base):
    base.transformer.h[1].mlp.c_fc.weight *= 1.1


@pytest.mark.parametrize(
    ("saver", "loader", "ranks", "edit"),
    [
        ("ddp", "ddp", 1, one_element),
        ("fsdp2", "fsdp2", 2, one_element),
        ("fsdp2", "fsdp1 full_shard", 3, one_element),
        ("fsdp1 full_shard", "ddp", 1, two_rows_swapped),
        ("ddp", "ddp", 2, two_rows_swapped),
        ("fsdp1 full_shard", "fsdp2", 3, every_element),
        ("fsdp2", "deepspeed 3 bf16", 2, every_element),
    ],
)
def test_a_resume_takes_the_same_base_on_any_layout_and_refuses_another(saver, loader, ranks, edit):
    def resume(edit):
        kind = loader if ranks > 1 else "local"
        return lambda rank: with_hook(kind, edit).accelerator.load_state("saved")

    save_one_step(saver)
    run(ranks, resume(lambda base: None))
    errors = run(ranks, lambda rank: error_of(resume(edit), rank))
    assert all(f"other values than in the job that saved it: {BASE}." in one for one in errors)


def test_a_base_that_changes_only_in_another_ranks_shard_is_stored_from_then_on():
    def rank_main(rank):
        script = with_hook("fsdp2")
        if rank == 1:
            local(script.model.get_parameter(BASE)).data[0, 1] = 7
        for folder in ("changed", "later"):
            script.step()
            if rank == 0:
                script.accelerator.save_state(folder)

    def resumed(rank):
        script = with_hook("ddp")
        script.accelerator.load_state("later")
        script.accelerator.save_state("resumed")

    run(2, rank_main)
    run(2, resumed)
    for folder in ("changed", "later", "resumed"):
        assert shardkeep.read(folder)[f"model/{BASE}"][6, 1] == 7


class Distilling(Trainer):
    """Its teacher follows the student from the third step on."""

    def __init__(self, *args, teacher_seed=5, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = seeded(untied_gpt, teacher_seed).eval()

    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            if self.state.global_step >= 2:
                self.teacher.lm_head.weight.data.lerp_(self.model.lm_head.weight, 0.5)
            wanted = self.teacher(inputs["input_ids"]).logits
        return (model(inputs["input_ids"]).logits - wanted).square().mean() * 100


def test_a_trainers_second_model_is_stored_once_it_moves_and_until_then_must_be_the_same():
    def train(source, **teacher):
        def make(*args, **kwargs):
            return Distilling(*args, **teacher, **kwargs)

        def rank_main(rank):
            trainer = make_trainer(
                "ddp", make, max_steps=5, output_dir="again" if source else "run"
            )
            trainer.train(source)
            return losses_of(trainer)

        return rank_main

    expected = run(2, train(None))
    stored = [
        any(one["name"].startswith("@teacher/") for one in manifest_of(folder)["tensors"])
        for folder in ("run/checkpoint-2", "run/checkpoint-3")
    ]
    assert stored == [False, True]
    assert run(2, train("run/checkpoint-3", teacher_seed=6)) == expected
    errors = run(2, lambda rank: error_of(train("run/checkpoint-2", teacher_seed=6), rank))
    assert "leaves out the frozen weights of 'teacher'" in errors[0]


def test_a_second_model_in_a_dict_that_shares_a_weight_with_the_first_is_stored_too():
    class Sharing(Distilling):
        teacher = property(
            lambda self: self.teachers["mean"],
            lambda self, one: vars(self).update(teachers={"mean": one}),
        )

    def train(source):
        trainer = make_trainer(
            "local", Sharing, max_steps=5, output_dir="again" if source else "run"
        )
        trainer.teacher.transformer.wpe = trainer.model.transformer.wpe.requires_grad_(False)
        trainer.train(source)
        return losses_of(trainer)

    assert run(1, lambda _: train(None)) == run(1, lambda _: train("run/checkpoint-3"))


def test_an_adapter_with_a_new_head_resumes_and_merges_whatever_the_seed():
    def train(source):
        def adapted():
            load = transformers.AutoModelForSequenceClassification.from_pretrained
            base = load("base", num_labels=3, pad_token_id=0)
            options = {"task_type": "SEQ_CLS", "fan_in_fan_out": True}
            return peft.get_peft_model(base, peft.LoraConfig(r=2, **options))

        folder = "again" if source else "run"
        trainer = make_trainer("local", model=adapted, seed=int(bool(source)), output_dir=folder)
        trainer.train_dataset = [row | {"labels": n % 3} for n, row in enumerate(ROWS)]
        trainer.train(source)
        return losses_of(trainer), trainer.model.merge_and_unload().state_dict()

    seeded(untied_gpt).save_pretrained("base")
    [(losses, merged)] = run(1, lambda _: train(None))
    assert run(1, lambda _: train("run/checkpoint-1"))[0][0] == losses
    report("export", "run", "out", "--merge-adapter")
    assert_same(load_file("out/model.safetensors"), merged)


def test_a_second_model_that_moved_in_an_earlier_train_call_is_still_stored():
    def rank_main(rank):
        trainer = make_trainer("local", Distilling)
        trainer.train()
        trainer.args.max_steps, trainer.args.output_dir = 1, "second"
        trainer.train()

    run(1, rank_main)
    assert "@teacher/lm_head.weight" in str(manifest_of("second/checkpoint-1")["tensors"])


def test_adalora_resumes_before_and_after_its_ranks_are_cut():
    class Allocates(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    def adalora():
        schedule = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 3, "total_step": 7}
        config = peft.AdaLoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **schedule)
        return peft.get_peft_model(untied_gpt(), config)

    def train(source):
        options = {"max_steps": 7, "output_dir": "again" if source else "run"}
        trainer = make_trainer("local", model=adalora, callbacks=[Allocates()], **options)
        trainer.train(source)
        return losses_of(trainer)

    (expected,) = run(1, lambda rank: train(None))
    assert run(1, lambda rank: [train(f"run/checkpoint-{n}") for n in (3, 5)]) == [[expected] * 2]


def test_an_adapter_with_another_alpha_gets_a_warning(caplog):
    def adapted(alpha):
        config = peft.LoraConfig(
            r=2, lora_alpha=alpha, target_modules=["c_attn"], fan_in_fan_out=True
        )
        return peft.get_peft_model(seeded(untied_gpt), config)

    with shardkeep.Keeper() as keeper:
        keeper.track(model=adapted(8))
        keeper.save().wait()
        for alpha in (8.0, 16):
            keeper.track(model=adapted(alpha))
            keeper.load()
            assert ("scaled otherwise than when it was saved: default" in caplog.text) == (
                alpha == 16
            )


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_an_offloaded_teacher_has_its_fingerprint_too(where):
    def train(source, seed, is_offloaded=True):
        def make(*args, **kwargs):
            trainer = Distilling(*args, teacher_seed=seed, **kwargs)
            if is_offloaded and where == "cpu":
                accelerate.cpu_offload(trainer.teacher, torch.device("cpu"))
            elif is_offloaded:
                accelerate.disk_offload(trainer.teacher, f"offload-{seed}", torch.device("cpu"))
            return trainer

        def rank_main(rank):
            try:
                make_trainer("local", make, max_steps=2).train(source)
            except shardkeep.MismatchError as error:
                return str(error)
            return logged

        return run(1, rank_main)[0]

    assert (
        train(None, 5) == train("run/checkpoint-1", 5) == train("run/checkpoint-1", 5, False) == []
    )
    assert "other values than in the job that saved it" in train("run/checkpoint-1", 6)


def test_a_second_model_with_no_weights_at_all_only_gets_a_warning():
    def rank_main(rank):
        trainer = make_trainer("local", max_steps=1)
        trainer.teacher = untied_gpt().to("meta")
        trainer.train()
        return logged

    assert "a change of the Trainer's teacher" in run(1, rank_main)[0][0]


class Comparing(Trainer):
    def compute_loss(self, model, inputs, **options):
        output = model(**inputs)
        with torch.no_grad():
            target = self.find_teacher()(**inputs).logits
        return output.loss + 10 * (output.logits - target).square().mean()


class Renewing(Comparing):
    reference = None

    def find_teacher(self):
        if self.reference is None or self.state.global_step % 3 == 0:
            self.reference = copy.deepcopy(self.model).eval()
        return self.reference


@pytest.mark.parametrize("is_there_at_first", [True, False])
def test_a_reference_that_training_makes_or_replaces_is_stored(is_there_at_first):
    def train(source):
        trainer = make_trainer("local", Renewing, lambda: untied_gpt(0.3), max_steps=6)
        if is_there_at_first:
            trainer.reference = copy.deepcopy(trainer.model).eval()
        trainer.train(source)
        assert logged == []
        return losses_of(trainer)

    unbroken = run(1, lambda _: train(None))
    for step in (2, 3, 4):
        assert run(1, lambda _, step=step: train(f"run/checkpoint-{step}")) == unbroken


class WithALoss(Comparing):
    def find_teacher(self):
        return self.loss["guide"]


def test_another_teacher_within_a_loss_that_holds_the_model_is_refused():
    def train(seed, source=None):
        trainer = make_trainer("local", WithALoss)
        trainer.loss = torch.nn.ModuleDict(
            {"model": trainer.model, "guide": seeded(untied_gpt, seed)}
        )
        trainer.train(source)

    run(1, lambda _: train(1))
    run(1, lambda _: train(1, "run/checkpoint-2"))
    assert "loss_guide" in run(1, lambda _: error_of(train, 2, "run/checkpoint-2"))[0]


def test_another_model_that_is_made_during_training_is_refused_if_it_differs():
    class Late(transformers.TrainerCallback):
        def __init__(self, seed):
            self.seed = seed

        def on_step_begin(self, *args, **kwargs):
            if not hasattr(self.trainer, "judge"):
                self.trainer.judge = seeded(lambda: torch.nn.Linear(3, 3), self.seed)

    def train(seed, source=None):
        late = Late(seed)
        late.trainer = make_trainer("local", callbacks=[late])
        late.trainer.train(source)
        return logged

    assert run(1, lambda _: train(1)) == run(1, lambda _: train(1, "run/checkpoint-2")) == [[]]
    (error,) = run(1, lambda _: error_of(train, 2, "run/checkpoint-2"))
    assert "made its judge during training" in error
