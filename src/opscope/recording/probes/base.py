"""What the recording side expects of a probe."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opscope import _native
from opscope.formats.capture import Feature
from opscope.formats.kinds import Phase
from opscope.recording.probes.private import Private


class Wanted(NamedTuple):
    features: Feature = Feature.NONE  # by any recording, now
    later: Feature = Feature.NONE  # by any recording, whenever it is not paused
    split_fusion: bool = False  # by any recording, paused or not, since graphs are built ahead of time
    selective: bool = False  # some recording wants eager operators or those of graphs, but not both
    every_step: bool = False  # some recording, paused or not, wants detail from every step
    is_light: bool = False  # operators and layers are left out for now, whatever `features` has
    some_shapes: bool = False  # shapes are wanted for now, even without Feature.SHAPES
    is_child: bool = False  # another recorded process started this one


class Probe:
    """Made when a recording is open and its framework is imported, and closed with the last recording.

    Calls come one at a time, but from any thread. A probe that raises is closed, with one notice.
    """

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()  # run by `close`
        self.spent = 0  # nanoseconds that an engine's own profiler has cost
        self.failure: Exception | None = None

    @classmethod
    def create(cls) -> "Probe":
        """A probe that fails halfway leaves no patch behind."""
        probe = cls.__new__(cls)
        try:
            cls.__init__(probe)
        except BaseException:
            probe.undo.close()
            raise
        return probe

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """For a probe's work inside a call of the program's. After an error the probe is closed."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """What `guard` does with an error. Code that runs for each request spares itself the generator."""
        self.failure = self.failure or error

    def configure(self, wanted: Wanted) -> None:
        """Called first, and then just before every change. Events are still taken as they were until now."""

    def started(self) -> None:
        """Called just after a recording has begun or resumed, and is taking events."""

    def flush(self) -> None:
        """Wait for the engine and hand over its events. Called before every change, and to read a result."""

    def catch_up(self) -> None:
        """Wait briefly for a device that runs behind. Called before a recording ends or is read."""

    def poll(self) -> None:
        """Called from a background thread ten times a second, down to once where it has little to do."""

    def before_fork(self) -> None:
        """Stop any thread of the probe's own. `configure` follows, in the parent and in the child."""

    def after_fork_in_child(self) -> None:
        """Forget what belongs to the parent. The patches stay."""

    def close(self) -> None:
        self.undo.close()

    def patch(self, owner: object, name: str, replacement: object) -> None:
        """Replace an attribute until `close`. If someone else has replaced ours by then, theirs stays."""
        original = vars(owner)[name]
        setattr(owner, name, replacement)

        def restore() -> None:
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        self.undo.callback(restore)

    def wrap(self, private: Private, wrapper: Callable[[Any], object]) -> None:
        """Replace a function with `wrapper(function)` until `close`."""
        self.patch(private.owner, private.name, wrapper(private.get()))

    def watch(
        self, function: object, phase: Phase, name: int = 0, describe: Callable[..., object] | None = None
    ) -> None:
        _native.watch(function, phase, name, describe)
        self.undo.callback(_native.unwatch, function)
