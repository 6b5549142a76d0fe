"""What a resume restores of a script's own sampler."""

import itertools

import pytest
import torch
from torch.utils import data

from frameworks import make_accelerator
from loops import SAMPLES, Loop, Noisy, after
from ranks import logged, run
from samplers import Counting


def test_a_list_that_a_sampler_shares_stays_shared_and_the_scripts_settings_stay_its_own():
    def loop(note):
        sampler, settings = Counting(), {"note": note}
        sampler.settings, order = settings, sampler.order
        made = Loop("local", 0, loader=lambda: data.DataLoader(Noisy(), 2, sampler=sampler))
        settings["steps"] = 12
        return made, sampler, order, settings

    def resume(_):
        made, sampler, order, settings = loop("second")
        made.accelerator.load_state("step-12")
        assert sampler.order is order
        assert sampler.settings is settings
        return order != sorted(order), settings["note"]

    run(1, lambda _: loop("first")[0].run_to(12, None, (12,)))
    assert run(1, resume) == [(True, "second")]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_weights_that_the_loop_gives_its_sampler_are_restored(is_lazy):
    class Hard(Counting):
        def __init__(self):
            self.weights, self.generator = torch.ones(SAMPLES), torch.Generator()

        def __iter__(self):
            def draw():
                return int(torch.multinomial(self.weights, 1, generator=self.generator))

            draws = (draw() for _ in range(SAMPLES))
            return draws if is_lazy else iter(list(draws))

    def train(first):
        accelerator, sampler, bare = make_accelerator("local"), Hard(), torch.nn.Linear(1, 1)
        loader = data.DataLoader(range(SAMPLES), 4, sampler=sampler)
        optimizer = torch.optim.SGD(bare.parameters())
        _, optimizer, loader = accelerator.prepare(bare, optimizer, loader)
        if first:
            accelerator.load_state(f"step-{first}")
        seen = []
        while first + len(seen) < 3 * len(loader):
            for indices in loader:
                seen.append(indices.tolist())
                optimizer.step()
                sampler.weights[7 * (first + len(seen)) % SAMPLES] += 20
                if not first and len(seen) in saves:
                    accelerator.save_state(f"step-{len(seen)}")
        return seen

    saves = 3, SAMPLES // 4, SAMPLES // 4 + 5
    [unbroken] = run(1, lambda _: train(0))
    for first in saves:
        assert run(1, lambda _, first=first: train(first)) == [unbroken[first:]], first


class Pile:
    def __init__(self):
        self.taken = 0

    def take(self):
        self.taken += 1
        return self.taken % SAMPLES


class WithIterator(Counting):
    def __init__(self):
        self.indices = iter([7 * number % (SAMPLES - 1) for number in range(9 * SAMPLES)])

    def __iter__(self):
        return itertools.islice(self.indices, SAMPLES)


class WithManyHelpers(Counting):
    def __init__(self):
        self.piles = [Pile() for _ in range(5000)]

    def __iter__(self):
        return (self.piles[-1 - number % 3].take() for number in range(SAMPLES))


@pytest.mark.parametrize("sampler", [WithIterator, WithManyHelpers])
def test_a_sampler_goes_on_from_a_running_iterator_and_from_thousands_of_helpers(sampler):
    def loop():
        return Loop("local", 0, loader=lambda: data.DataLoader(Noisy(), 2, sampler=sampler()))

    def resumed(rank):
        made = loop()
        made.accelerator.load_state("step-12")
        return made.run_to(24), logged

    unbroken = run(1, lambda _: loop().run_to(24, None, (12,)))
    assert run(1, resumed) == [(after(12, unbroken)[0], [])]


def test_a_sampler_whose_place_cannot_be_stored_gets_a_warning():
    class Endless(Counting):
        def __init__(self):
            self.indices = itertools.cycle(range(SAMPLES - 1))

        def __iter__(self):
            return itertools.islice(self.indices, SAMPLES)

    def loop():
        return Loop("local", 0, loader=lambda: data.DataLoader(Noisy(), 2, sampler=Endless()))

    run(1, lambda _: loop().run_to(12, None, (12,)))
    [[warning]] = run(1, lambda _: (loop().accelerator.load_state("step-12"), logged)[1])
    assert "sampler.indices cannot be stored" in warning
