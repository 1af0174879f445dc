"""Makes all ranks stop, or fail, at the same iteration."""

from __future__ import annotations

from .._values.errors import OtherRankError, describe
from .._values.secrets import redact
from .dispatch import Failures
from .ranks import exchange
from .run import Run


class Agreement:
    """In one process, a stop or a failure holds at once. If it is `shared`, it waits for `reach`."""

    def __init__(self, run: Run, failures: Failures, *, shared: bool) -> None:
        self._run, self._failures = run, failures
        self.shared = failures.deferred = shared
        self.due = self._stop_agreed = False

    @property
    def stopping(self) -> bool:
        return self._stop_agreed if self.shared else self._run.stop_reason is not None

    def share_id(self) -> None:
        if self.shared:
            self._run.id = exchange(self._run.id)[0]

    def withdraw(self) -> None:
        """Go on alone, since the other ranks are elsewhere."""
        self.shared = self._failures.deferred = False

    def reach(self) -> None:
        """Raise on every rank if a plugin failed on any. Otherwise take the lowest rank's reason to stop."""
        self.due, run, failures = False, self._run, self._failures
        if self.shared:
            failure = None if failures.fatal is None else redact(describe(failures.fatal))
            own = failure, run.stop_reason
            for rank, (failure, reason) in exchange(None if own == (None, None) else own).items():
                if failure is not None and failures.fatal is None:
                    failures.fatal = OtherRankError(f"a plugin failed on rank {rank}: {failure}")
                if reason is not None and not self._stop_agreed:
                    run.stop_reason, self._stop_agreed = reason, True
        failures.raise_fatal()
