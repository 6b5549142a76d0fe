"""Damage is caught by verify, read and load. These sample the bytes; tests/cpp tries them all."""

import random
import shutil
from pathlib import Path

import pytest

import shardkeep
from ranks import IS_SOAK, README, cli, error_of, run
from training import Job, Lora, assert_same, stitch

pytestmark = pytest.mark.soak

SAMPLES = 40 if IS_SOAK else 1


def flipped(sound, dice):
    at = dice.randrange(len(sound))
    return sound[:at] + bytes([sound[at] ^ 1 << dice.randrange(8)]) + sound[at + 1 :]


def damaged_versions(sound, dice):
    yield sound[:-1] + bytes([sound[-1] ^ 1])
    yield sound + b" "
    for _ in range(SAMPLES):
        yield flipped(sound, dice)
        yield sound[: dice.randrange(len(sound))]


def each_damage(files):
    """Yields a file's name while it is damaged."""
    dice = random.Random(1)
    for file in sorted(files):
        sound = file.read_bytes()
        for version in damaged_versions(sound, dice):
            file.write_bytes(version)
            yield file.name
        file.write_bytes(sound)


def assert_verify_names(name):
    verified = cli("verify", "saved")
    assert verified.returncode == 1
    assert name in verified.stdout


@pytest.fixture
def saved():
    def script(rank):
        job = Job("full_shard", Lora)
        with job.keeper() as keeper:
            job.step()
            keeper.save("saved")
        return job.held()

    return stitch(run(2, script))


def test_damage_to_any_file_is_named_and_leaves_the_model_alone(saved):
    files = [file for file in Path("saved").iterdir() if file.name != README]
    assert len(files) == 7
    job = Job("local", Lora, seed=9)
    job.step()
    with job.keeper() as keeper:
        before = stitch([job.held()])
        for name in each_damage(files):
            assert_verify_names(name)
            assert name in error_of(shardkeep.read, "saved")
            assert name in error_of(keeper.load, "saved")
            assert_same(stitch([job.held()]), before)
        assert keeper.load("saved") == 1
    assert_same(stitch([job.held()]), saved)


def test_damage_to_a_hooks_file_is_named():
    def attach(directory, *_):
        Path(directory, "unet").mkdir()
        Path(directory, "unet/weights.bin").write_bytes(bytes(range(256)))
        Path(directory, "config.json").write_text("{}")

    with Job("local").keeper() as keeper:
        keeper._core.save_with(attach, "saved").wait()
        for name in each_damage([Path("saved/config.json"), Path("saved/unet/weights.bin")]):
            assert_verify_names(name)
            assert name in error_of(keeper.load, "saved")
    assert cli("verify", "saved").returncode == 0

    Path("saved/config.json").unlink()
    job = Job("local", seed=9)
    with job.keeper({"checkpoint": {"verify_hook_files": False}}) as keeper:
        keeper.load("saved")
    assert_same(job.model.state_dict(), Job("local").model.state_dict())


def test_a_checkpoint_of_symbolic_links_loads_and_the_next_does_not_depend_on_it(saved):
    Path("cached").mkdir()
    for file in Path("saved").iterdir():
        Path("cached", file.name).symlink_to(file.resolve())
    job = Job("local", Lora, seed=9)
    with job.keeper() as keeper:
        keeper.load("cached")
        keeper.save("next").wait()
    shutil.rmtree("saved")
    assert_same(shardkeep.read("next"), saved)
