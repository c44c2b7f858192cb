"""Who owns each trained parameter, as the runtime has decided. Unless sharded, all own all."""

from collections.abc import Mapping

from accel._native.session import Session
from accel._state.memory import Saved
from accel._state.shardable import refuse_shared_memory


class Owners:
    """The owners, by the parameters' names.

    Attributes:
        trained: The trained parameters.
        is_asked_for: Whether `training.shard` is on, even if there are too few workers for it.
        divided: Those that have owners. Empty unless the run is sharded.
        foreign: Those that this worker does not own.
    """

    def __init__(self, session: Session, trained: Mapping[str, Saved]) -> None:
        """Once every parameter is registered."""
        lib, self.trained = session.lib, trained
        self.is_asked_for = session.setting("training.shard") != "off"
        if self.is_asked_for:
            refuse_shared_memory({name: each.fetch() for name, each in trained.items()})
        self.divided = {
            name for name in trained if lib.accel_first_owner(trained[name].handle) >= 0
        }
        self.foreign = {name for name in self.divided if not lib.accel_owns(trained[name].handle)}
        session.check()

    @property
    def is_sharded(self) -> bool:
        return bool(self.divided)
