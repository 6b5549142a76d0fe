"""What a keeper does between the script's calls. It may outlive the script's Keeper."""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep._compat import process_group
from shardkeep._compat.interrupts import keep_interrupts
from shardkeep._compat.workers import shelter_workers
from shardkeep._core.handle import Core, StrPath
from shardkeep._ffi.abi import Moment
from shardkeep._gate import groups, pipelines
from shardkeep._gate.gate import Gates
from shardkeep._runtime import graphs, lifetime, uneven
from shardkeep._runtime.callbacks import Callbacks
from shardkeep._runtime.steps import EngineStepWatcher, StepWatcher
from shardkeep._runtime.successors import watch_for_successors
from shardkeep._tracked.models.buffers import CopyPolicy
from shardkeep._tracked.registry import Registry
from shardkeep._unwrap.model import WholeModel

logger = logging.getLogger("shardkeep")


class Tracking:
    def __init__(self, keeper: object, config: StrPath | Mapping[str, Any] | None) -> None:
        keep_interrupts()
        process_group.install_patches()
        graphs.install_patches()
        uneven.install_patches()
        lifetime.find_dropped()
        members = process_group.Members.of_job()
        self.registry = Registry(members.rank)
        watch_for_successors(self.registry)
        self.wholes: dict[str, WholeModel] = {}
        # A framework's way to make the saves that the configuration asks for.
        self.saver: weakref.WeakMethod[Callable[[bool], None]] | None = None
        self._due_saver: Callable[[bool], None] | None = None  # keeps it alive for a last step
        self._watchers: dict[str, list[StepWatcher | EngineStepWatcher]] = {}
        self._stepped: dict[str, set[int]] = {}  # of a list of optimizers, in the step under way
        self._gates: Gates | None = None
        own = weakref.proxy(self)
        save = functools.partial(Tracking._save_unasked, own)
        trainer = Callbacks(self.registry, members, save)
        self.core = core = Core(config, trainer)
        try:
            self.lifetime = lifetime.Lifetime(keeper, core, self._let_go)
        except BaseException as exception:
            core.close(exception)
            raise
        self.registry.is_found_split = functools.partial(Core.is_split, weakref.proxy(core))
        reads_marks = core.ranks > 1 or core.is_lazy or core.saves_unasked
        self.registry.copy_policy = CopyPolicy.of(core.pool_bytes, reads_marks)
        if signals := core.signals():
            shelter_workers(signals)
        self._gates = Gates(core, functools.partial(Tracking._before_pass, own))
        groups.add_keeper(self._gates)
        lifetime.await_releases()

    def track(self, objects: dict[str, Any]) -> None:
        """Also takes the adapter's own names."""
        registry = self.registry
        pipelines.install_patches()
        with registry.adding(objects) as added:
            were_split = [model.structure.is_split for model in registry.models()]
            self.core.track(added)
            # Core has now compared its names with those of the other ranks.
            if were_split != [model.look().is_split for model in registry.models()]:
                registry.refresh()
                self.core.track(list(registry.objects))
        self.wholes = {
            model.name: self.wholes[model.name]
            if model.name in self.wholes and model.name not in objects
            else WholeModel(model, self.core)
            for model in reversed(registry.models())
            if not model.name.startswith("@")
        }
        for name in {one.name: None for one in registry.optimizers() if one.name in objects}:
            self._watch(name)
        modules = (one for model in registry.models() for one in model.module.modules())
        if self._gates:
            groups.note_tracked(self._gates, map(id, modules))
        registry.note_weights()

    def save_if_due(self, moment: Moment = Moment.BETWEEN_STEPS) -> None:
        with self.lifetime.lock:
            self.core.save_if_due(moment)

    def end_unknown_graphs(self) -> None:
        for watcher in itertools.chain.from_iterable(self._watchers.values()):
            watcher.end_unknown_graph()

    def refuse_private_edits(self, name: str | None = None) -> None:
        for model, whole in self.wholes.items():
            if name in (None, model):
                whole.refuse_edits()

    def close(self, exception: BaseException | None) -> None:
        groups.end_passes()
        self._detach()
        self.lifetime.close(exception)

    def _watch(self, name: str) -> None:
        lifetime.release_finished()
        for watcher in self._watchers.get(name, ()):
            watcher.detach()
        members = [one for one in self.registry.optimizers() if one.name == name]
        self._watchers[name], self._stepped[name] = [], set()
        for tracked in members:
            fence = functools.partial(self._fence, name)
            end_step = functools.partial(self._end_step, name)
            if len(members) > 1:
                fence = functools.partial(self._fence_member, name, id(tracked))
                end_step = functools.partial(self._end_member_step, name, id(tracked))
            self._watchers[name].append(
                EngineStepWatcher(tracked.engine, fence, end_step)
                if tracked.engine
                else StepWatcher(tracked.optimizer, fence, end_step, self.core.is_lazy)
            )

    def _fence_member(self, name: str, member: int, begins_step: bool) -> None:
        """A list of optimizers makes one step, however many a rank has."""
        if member in self._stepped[name]:  # so the script leaves another out
            self._stepped[name].clear()
            self._end_step(name)
        if not self._stepped[name]:
            self._fence(name, begins_step)

    def _end_member_step(self, name: str, member: int) -> None:
        self._stepped[name].add(member)
        members = (one for one in self.registry.optimizers() if one.name == name)
        if all(id(one) in self._stepped[name] or not one.parameters() for one in members):
            self._stepped[name].clear()
            self._end_step(name)

    def _fence(self, optimizer: str, begins_step: bool) -> None:
        groups.connect_new_groups()
        with self.lifetime.lock:
            if self.lifetime.is_closed:
                return self._warn_of_unsaved_steps()
            self.core.fence(optimizer if begins_step else None)
            if begins_step:
                groups.begin_step()
            for whole in self.wholes.values():
                whole.before_step()
        return None

    def _end_step(self, name: str) -> None:
        groups.end_passes()  # a module's forward may hold the whole loop
        with self.lifetime.lock:
            if self.lifetime.is_closed:
                return
            members: Any = self.registry.objects[name].members
            has_new_state = False
            for optimizer in members:
                self.registry.after_step(optimizer)
                has_new_state |= optimizer.has_new_state()
            self.core.end_step(name)
            self.lifetime.has_stepped = True
            self._due_saver = self.saver() if self.saver and self.core.is_due() else None
            # State that cannot be saved is refused now, and not at the first save, hours later.
            # And DDP does not average a weight that is unfrozen late, so core compares anew.
            if has_new_state:
                with self.registry.allowing_meta():
                    self.core.track([name])

    def _warn_of_unsaved_steps(self) -> None:
        if self.core.saves_unasked and self.lifetime.was_dropped:
            self.lifetime.was_dropped = False
            logger.warning(
                "this optimizer's steps are no longer saved, since the script has dropped the "
                "Keeper or Accelerator that tracked it. Keep that in a variable"
            )

    def _before_pass(self) -> None:
        for whole in self.wholes.values():
            whole.before_pass()

    def _save_unasked(self, is_trial: bool) -> None:
        saver, self._due_saver = self.saver and self.saver(), None
        if saver:
            saver(is_trial)
        else:
            self.core.save(None)

    def _detach(self) -> None:
        while self._watchers:
            for watcher in self._watchers.popitem()[1]:
                watcher.detach()

    def _let_go(self) -> None:
        # On another thread than the script's, which may be running the hooks just now.
        if self.lifetime.was_dropped:
            self._watchers = {}
        self._detach()
        if self._gates:
            groups.remove_keeper(self._gates, later=self.lifetime.was_dropped)
        self.registry.clear()
        self.wholes, self._due_saver = {}, None
