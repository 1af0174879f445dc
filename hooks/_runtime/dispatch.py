"""Delivers one run's events: in pluggy's order, without its call cost, and with errors contained."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import pluggy

from .._loading.registry import HOOK_ARGUMENTS, arguments_of
from .._values.errors import describe
from .._values.logging import get_logger
from .._values.secrets import redact
from ..specs import EVENTS
from .fast_path import compile_calls

log = get_logger("trainhooks")


def runs_on_all_ranks(plugin: object) -> bool:
    return bool(getattr(plugin, "all_ranks", False) or getattr(plugin, "per_rank", False))


def is_critical(manager: pluggy.PluginManager, plugin: object) -> bool:
    """Training must not go on without a plugin that acts on it, unless the plugin says that it may."""
    acts = any(hook.name in ("on_gradients", "on_update") for hook in manager.get_hookcallers(plugin) or ())
    return bool(getattr(plugin, "critical", acts))


@dataclass(frozen=True)
class PluginStats:
    """What one plugin cost in one run. `seconds` is an estimate if events came over 2,000 a second."""

    calls: int = 0
    failures: int = 0
    seconds: float = 0.0
    last_error: str | None = None


@dataclass(eq=False)
class _Account:
    """One plugin's running totals."""

    name: str
    plugin: object
    critical: bool
    failures: int = 0
    seconds: float = 0.0
    last_error: str | None = None


class _Target(NamedTuple):
    function: Callable[..., Any]
    positions: tuple[int, ...]
    is_wrapper: bool
    account: _Account


class Failures:
    """Counts and logs plugins' errors, and holds the first that must not be contained."""

    def __init__(self) -> None:
        self.fatal: BaseException | None = None
        self.raised: BaseException | None = None
        self._counts: dict[tuple[str, str], int] = {}

    def record(self, account: _Account, hook: str, error: BaseException) -> None:
        account.failures += 1
        account.last_error = redact(f"{hook}: {describe(error)}")
        if account.critical or not isinstance(error, Exception):
            if self.fatal is None:  # the summary counts any that follow
                error.add_note(f"Raised by the trainhooks plugin {account.name!r} in {hook}.")
                self.fatal = error
            return
        count = self._counts[account.name, hook] = self._counts.get((account.name, hook), 0) + 1
        if count == 1:
            log.error("plugin failed; training goes on", plugin=account.name, hook=hook, exc_info=error)
        elif str(count).rstrip("0") == "1":
            log.error("plugin keeps failing", plugin=account.name, failures=count, error=account.last_error)

    def raise_fatal(self) -> None:
        if self.fatal is not None:
            self.raised, self.fatal = self.fatal, None
            raise self.raised


class Channel:
    """One event's implementations. `send` takes all of the hook's arguments, by position."""

    def __init__(self, hook: str, targets: list[_Target], failures: Failures) -> None:
        self.hook = hook
        self.targets = targets
        self._failures = failures
        self.reached = self._delivered = 0
        build = compile_calls(len(HOOK_ARGUMENTS[hook]), tuple(target.positions for target in targets))
        self.send: Callable[..., None]
        self.send, self._sent = build(
            self.failed, [t.account for t in targets], [t.function for t in targets]
        )
        if any(target.is_wrapper for target in targets):
            self.send = self.deliver

    @property
    def events(self) -> int:
        return self._delivered + int(self._sent())

    def failed(self, index: int, error: BaseException) -> None:
        self._failures.record(self.targets[index].account, self.hook, error)

    def deliver(self, *arguments: Any, on_error: Callable[[int, BaseException], None] | None = None) -> None:
        """The general path, which also runs wrappers. A wrapper's `yield` gives the others' results."""
        self._delivered += 1
        results: list[Any] = []
        suspended: list[tuple[int, Generator[None, Any, Any]]] = []

        def attempt(index: int, step: Callable[..., Any], *values: Any) -> Any:
            start = perf_counter()
            try:
                try:
                    return step(*values)
                finally:
                    self.targets[index].account.seconds += perf_counter() - start
            except BaseException as error:
                if on_error is None and not isinstance(error, Exception):
                    raise
                (on_error or self.failed)(index, error)
                return None

        for index, target in enumerate(self.targets):
            self.reached = index
            values = [arguments[position] for position in target.positions]
            if target.is_wrapper:
                if wrapper := attempt(index, _enter_wrapper, target.function(*values)):
                    suspended.append((index, wrapper))
            elif (result := attempt(index, target.function, *values)) is not None:
                results.append(result)
        for index, wrapper in reversed(suspended):
            attempt(index, _leave_wrapper, wrapper, results)


def _enter_wrapper(wrapper: Generator[None, Any, Any]) -> Generator[None, Any, Any]:
    for _ in wrapper:
        return wrapper
    raise RuntimeError("a wrapper must yield once, but this one returned first")


def _leave_wrapper(wrapper: Generator[None, Any, Any], results: list[Any]) -> None:
    try:
        wrapper.send(results)
    except StopIteration:
        return
    raise RuntimeError("a wrapper must yield once, but this one yielded again")


class Dispatcher:
    """One run's channels to the plugins that hear this rank."""

    def __init__(self, manager: pluggy.PluginManager, *, rank: int = 0, strict: bool = False) -> None:
        self.failures = Failures()
        self._accounts = {
            name: _Account(name, plugin, strict or is_critical(manager, plugin))
            for name, plugin in reversed(manager.list_name_plugin())
            if rank == 0 or runs_on_all_ranks(plugin)
        }
        hooks = [event.hook for event in EVENTS.values()]
        self.channels = {hook: Channel(hook, self._targets(manager, hook), self.failures) for hook in hooks}

    def _targets(self, manager: pluggy.PluginManager, hook: str) -> list[_Target]:
        return [
            _Target(
                implementation.function,
                tuple(HOOK_ARGUMENTS[hook].index(name) for name in arguments_of(implementation.function)),
                implementation.wrapper,
                self._accounts[implementation.plugin_name],
            )
            for implementation in reversed(getattr(manager.hook, hook).get_hookimpls())
            if implementation.plugin_name in self._accounts
        ]

    def plugins_of(self, hook: str) -> list[object]:
        return [target.account.plugin for target in self.channels[hook].targets]

    def start(self, run: object) -> None:
        """Deliver `on_run_start`. An error raises, and plugins that did not start will not hear the end."""
        channel = self.channels["on_run_start"]

        def abandon(index: int, error: BaseException) -> None:
            failed = channel.targets[index]
            unstarted = {target.account for target in (failed, *channel.targets[channel.reached + 1 :])}
            ending = self.channels["on_run_end"]
            ending.targets = [target for target in ending.targets if target.account not in unstarted]
            failed.account.failures += 1
            failed.account.last_error = redact(f"on_run_start: {describe(error)}")
            raise error

        channel.deliver(run, on_error=abandon)

    def end(self, run: object, status: str, error: BaseException | None) -> None:
        """Deliver `on_run_end` to every started plugin, even if Ctrl-C lands in one of them."""
        channel = self.channels["on_run_end"]
        channel.deliver(run, status, error, on_error=channel.failed)

    def stats(self) -> dict[str, PluginStats]:
        calls = dict.fromkeys(self._accounts, 0)
        for channel in self.channels.values():
            for target in channel.targets:
                calls[target.account.name] += channel.events
        return {
            name: PluginStats(calls[name], account.failures, account.seconds, account.last_error)
            for name, account in self._accounts.items()
        }

    def log_summary(self, *, costs: bool = True) -> None:
        for name, stats in self.stats().items():
            fields = {
                "plugin": name,
                "calls": stats.calls,
                "failures": stats.failures,
                "seconds": stats.seconds,
            }
            if stats.failures:
                log.warning("plugin summary", **fields, last_error=stats.last_error)
            elif costs:
                log.info("plugin summary", **fields)
