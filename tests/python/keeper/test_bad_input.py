"""Bad input gets a message that names the cause, and loses nothing."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import shardkeep
from ranks import cli, error_of, manifest_of, names_in, run
from training import Box, Job, Net, assert_same, stitch, twin


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[checkpoint]\n\nkepe = 3",
            "line 3: unknown key 'kepe' in [checkpoint]; did you mean 'keep'?",
        ),
        ("[checkpoints]", "line 1: unknown key 'checkpoints'; did you mean [checkpoint]?"),
        ("keep = 3", "line 1: unknown key 'keep'; did you mean 'keep' under [checkpoint]?"),
        ("[checkpoint]\ntimeout = 3", "did you mean 'timeout' under [control]?"),
        ("[checkpoint]\nkeep = 0", "line 2: checkpoint.keep must be a whole number from 1"),
        ("[checkpoint]\nsnapshot = 'fast'", 'must be "copy" or "lazy", not \'fast\''),
        ("[strategy]\nname = ddp", "line 2: not valid TOML"),
        ("strategy = 'ddp'", "strategy must be a table, written [strategy]"),
        ("[strategy.options]\nstage = 2", "no strategy is named"),
        (
            "[strategy]\nname = 'zero'\noptions = {stge = 2}",
            "unknown option 'stge'; it takes stage",
        ),
        ("[strategy]\nname = 'zero'\noptions = {stage = 4}", "a whole number from 1 to 3"),
    ],
)
def test_a_mistake_in_toml(text, expected):
    Path("run.toml").write_text(text)
    message = error_of(shardkeep.Keeper, "run.toml")
    assert message.startswith("run.toml")
    assert expected in message


def test_a_mistake_in_a_dict_or_a_path():
    assert "did you mean 'keep'?" in error_of(shardkeep.Keeper, {"checkpoint": {"Keep": 1}})
    assert "its values must be strings" in error_of(shardkeep.Keeper, {"checkpoint": {"keep": {1}}})
    assert "is not UTF-8, in" in error_of(shardkeep.Keeper, {"checkpoint": {"dir": "caf\udce9"}})
    assert "absent.toml: No such file" in error_of(shardkeep.Keeper, "absent.toml")
    assert "expected a string or a path" in error_of(shardkeep.Keeper, 3)


def test_a_mistake_on_one_rank_reaches_all():
    def script(rank):
        mistake = error_of(shardkeep.Keeper, {"control": {"timeout": "soon" if rank else 5}})
        different = error_of(shardkeep.Keeper, {"strategy": {"name": "ddp" if rank else "zero"}})
        return mistake, different

    results = run(2, script)
    assert results[0][0].startswith("on rank 1: the configuration: control.timeout")
    assert all("rank 0 ('zero') and rank 1 ('ddp')" in text for _, text in results)


def saved_in(config=None):
    with Job("local").keeper(config) as keeper:
        return keeper.save().wait().parent


def test_where_the_configuration_comes_from(monkeypatch):
    here = Path.cwd()
    assert saved_in() == here / "checkpoints"
    Path("shardkeep.toml").write_text("checkpoint.dir = 'usual'")
    assert saved_in() == here / "usual"
    Path("configs").mkdir()
    Path("configs/a.toml").write_bytes(
        "\ufeff[checkpoint]\r\ndir = 'd\xe9j\xe0 {vu} %s/'\r\n".encode()
    )
    monkeypatch.setenv("SHARDKEEP_CONFIG", "configs/a.toml")
    assert saved_in() == here / "configs/d\xe9j\xe0 {vu} %s"
    assert saved_in({"checkpoint": {"dir": Path("given"), "keep": None}}) == here / "given"
    monkeypatch.setenv("SHARDKEEP_CONFIG", "absent.toml")
    assert "$SHARDKEEP_CONFIG: cannot read" in error_of(shardkeep.Keeper)


def test_a_launch_of_several_processes_without_a_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "init_process_group" in error_of(shardkeep.Keeper)


def save_steps(count):
    job = Job("local")
    with job.keeper() as keeper:
        for _ in range(count):
            job.step()
            keeper.save()


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": ("*data0*", Path.unlink, "is missing"),
    "short": ("*data0*", lambda path: os.truncate(path, 4100), "is too short"),
    "altered": ("*data0*", lambda path: flip(path, -3), "was altered"),
    "altered header": ("*own0*", lambda path: flip(path, 20), "was altered"),
    "missing manifest": ("*.json", Path.unlink, "is missing"),
    "short manifest": ("*.json", lambda path: os.truncate(path, 300), "not valid JSON"),
    "altered manifest": (
        "*.json",
        lambda path: flip(path, path.read_text().index('"step": ') + 8),
        "was altered",
    ),
}


def damage(step, kind):
    pattern, action, expected = DAMAGE[kind]
    file = next(Path(f"checkpoints/checkpoint-{step}").glob(pattern))
    action(file)
    return file.name, expected


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint(kind, caplog):
    save_steps(2)
    words = damage(2, kind)
    job = Job("local", seed=9)
    with job.keeper() as keeper:
        before = stitch([job.held()])
        verified = cli("verify", "checkpoints")
        assert verified.returncode == 1
        for message in (
            error_of(keeper.load, "checkpoints/checkpoint-2"),
            error_of(shardkeep.read, "checkpoints/checkpoint-2"),
            verified.stdout,
        ):
            assert all(word in message for word in (*words, "checkpoint-2"))
        assert_same(stitch([job.held()]), before)

        assert keeper.load() == 1
        assert_same(stitch([job.held()]), twin(1))
        assert "checkpoint-2 is damaged" in caplog.text
        assert "passing over it for checkpoint-1" in caplog.text

        damage(1, kind)
        assert "no checkpoint is whole" in error_of(keeper.load)
        assert names_in() == ["checkpoint-1", "checkpoint-2"]

        job.steps = 1
        job.step()
        assert_same(shardkeep.read(keeper.save().wait()), twin(2))


def test_all_ranks_pass_over_a_checkpoint_whose_damage_one_rank_finds():
    save_steps(2)
    damage(2, "altered")

    def script(rank):
        with Job("full_shard").keeper() as keeper:
            return keeper.load()

    assert run(3, script) == [1, 1, 1]


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept():
    save_steps(2)
    damage(2, "missing")
    job = Job("local")
    with job.keeper({"checkpoint": {"keep": 2}}) as keeper:
        job.steps = keeper.load()
        job.train(2)
        keeper.save().wait()
        assert names_in() == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
        job.step()
        keeper.save().wait()
        assert names_in() == ["checkpoint-3", "checkpoint-4"]


def test_an_object_that_is_tracked_after_the_load_is_warned_of(caplog):
    save_steps(1)
    job = Job("local")
    with shardkeep.Keeper() as keeper:
        keeper.track(model=job.model)
        keeper.load()
        keeper.track(optimizer=job.optimizer)
    assert "'optimizer' is tracked only now" in caplog.text


def test_no_checkpoint_at_all_is_step_zero(caplog):
    with Job("local").keeper() as keeper:
        assert keeper.load() == 0
        assert caplog.text == ""
        Path("checkpoints/checkpoint-7").mkdir(parents=True)
        assert keeper.load() == 0
        assert "Shardkeep committed none of checkpoint-7" in caplog.text
        assert "does not exist" in error_of(keeper.load, "checkpoints/checkpoint-8")
        assert "has no shardkeep.json" in error_of(keeper.load, "checkpoints/checkpoint-7")


def test_a_copied_and_renamed_checkpoint_loads():
    save_steps(1)
    shutil.copytree("checkpoints/checkpoint-1", os.fsdecode(b"caf\xe9 copy"))
    assert_same(shardkeep.read(os.fsdecode(b"caf\xe9 copy/")), twin(1))


class Other(Net):
    def __init__(self):
        super().__init__()
        self.second = nn.Linear(7, 6, bias=False)
        self.extra = nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize("strategy", ["ddp", "full_shard"])
def test_a_model_that_does_not_match_is_left_as_it_was(strategy):
    save_steps(1)

    def script(rank):
        job = Job(strategy, Other, seed=9)
        with job.keeper() as keeper:
            before = job.held()
            message = error_of(keeper.load)
            assert_same(stitch([job.held()]), stitch([before]))
            return message

    for message in run(2, script):
        assert "Missing from the checkpoint: extra.weight" in message
        assert "Only in the checkpoint: second.bias" in message
        assert "second.weight is F32 [4, 7] there but F32 [6, 7] here" in message


def test_a_mismatch_on_one_rank_overwrites_nothing_on_any():
    save_steps(1)

    def script(rank):
        job = Job("local", Other if rank else Net, seed=9)
        with job.keeper() as keeper:
            before = job.held()
            message = error_of(keeper.load)
            assert_same(stitch([job.held()]), stitch([before]))
            return message

    assert all("on rank 1: 'model' does not match" in text for text in run(2, script))


def test_an_optimizer_or_object_that_does_not_match():
    save_steps(1)
    model = Net()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=torch.optim.AdamW(model.first.parameters()))
        assert "Only in the checkpoint: head.bias, head.weight" in error_of(keeper.load)
        keeper.track(optimizer=torch.optim.AdamW(model.parameters()), ema=Box())
        assert "'ema' is tracked but is not in" in error_of(keeper.load)
        assert "'emma' is not tracked" in error_of(keeper.load, only=["emma"])
        assert_same(model.state_dict(), before)
        assert keeper.load(only=["model", "optimizer"]) == 1


def test_weights_in_another_dtype_are_cast_with_a_warning(caplog):
    save_steps(1)
    model = Net().bfloat16()
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model)
        assert keeper.load() == 1
    assert torch.equal(model.head.weight, twin(1)["model/head.weight"].bfloat16())
    assert "from torch.float32 to torch.bfloat16" in caplog.text


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: 3, "lacks state_dict()"),
        (lambda: torch.utils.data.DataLoader([1]), "StatefulDataLoader"),
        (lambda: Box(a=[object()]), "thing/a/0 is a object, which cannot be saved without pickle"),
        (lambda: Box(a=nn.PReLU()), "thing/a is a PReLU, which cannot be saved"),
        (lambda: Box(a=torch.ones(1, dtype=torch.complex128)), "thing/a is torch.complex128"),
        (lambda: Box(a=torch.ones(1, device="meta")), "thing/a is on the meta device"),
    ],
)
def test_what_cannot_be_saved_is_refused_when_it_is_tracked(make, expected):
    with Job("local").keeper() as keeper:
        assert expected in error_of(keeper.track, thing=make())
        saved = manifest_of(keeper.save().wait())
    assert [one["name"] for one in saved["objects"]] == ["model", "optimizer", "@random"]


@pytest.mark.parametrize("url", ["az://bucket/run", Path("gs://bucket/run"), "git+ssh://host/run"])
def test_a_url_is_not_taken_for_a_folder(url):
    assert "is a URL" in error_of(shardkeep.Keeper, {"checkpoint": {"dir": url}})
    with Job("local").keeper() as keeper:
        for call in (
            keeper.save,
            keeper.load,
            shardkeep.read,
            lambda to: keeper.export("model", to),
        ):
            assert "is a URL" in error_of(call, url)
        assert not list(Path().iterdir())
        for folder in (Path(url).absolute(), "12:30", "a b:/c"):
            assert shardkeep.read(keeper.save(folder).wait())


def test_an_object_whose_state_dict_is_a_collective_is_refused():
    class Gathers(Box):
        def state_dict(self):
            return {"weight": self.state["weight"].full_tensor()}

    def script(rank):
        gathers = Gathers(weight=Job("full_shard").bare.first.weight)
        with shardkeep.Keeper() as keeper:
            assert "issues a collective" in error_of(keeper.track, thing=gathers)

    run(2, script)


def test_wrong_calls():
    Path("file").write_text("mine")
    with shardkeep.Keeper() as keeper:
        assert "nothing is tracked" in error_of(keeper.save)
        assert "no '/'" in error_of(keeper.track, **{"a/b": Net()})
        keeper.track(model=Net())
        assert "(tracked: model)" in error_of(keeper.state_dict, "modle")
        assert "file is not a directory" in error_of(keeper.save, "file")
        assert "NUL" in error_of(keeper.save, "a\0b")
        assert "empty" in error_of(keeper.save, "")
    assert "closed" in error_of(keeper.save)
    assert Path("file").read_text() == "mine"
    assert names_in(".") == ["file"]


def test_a_tilde_is_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with shardkeep.Keeper() as keeper:
        keeper.track(model=Net())
        assert keeper.save("~/saved").wait() == tmp_path / "home/saved"
        assert keeper.export("model", "~/exported") == tmp_path / "home/exported"
        keeper.load("~/saved")
    assert shardkeep.read("~/saved")
    assert os.listdir() == ["home"]
    with pytest.raises(FileNotFoundError):
        shardkeep.read("~/absent")


def test_wrong_arguments_of_shard():
    with shardkeep.Keeper() as keeper:
        assert "not a dtype" in error_of(keeper.shard, Net(), compute="bf16")
        assert "units has 'Linear'" in error_of(keeper.shard, Net(), "Linear")
        assert "neither a module of the model" in error_of(keeper.shard, Net(), Net())
