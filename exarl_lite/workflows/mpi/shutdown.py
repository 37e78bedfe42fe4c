"""How ranks end a run together, with no message left over to confuse the next one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from exarl_lite.workflows.messages import Release, Stop, StopConfirmed
from exarl_lite.workflows.mpi.mailbox import Mailbox, Tag
from exarl_lite.workflows.mpi.world import sleep_after, wait_for
from exarl_lite.workflows.ranks import LEADER

T = TypeVar("T")


def stop_all(mailbox: Mailbox, timeout: Callable[[], float]) -> tuple[dict[int, Any], list[int]]:
    """Runs on the leader. Returns each rank's usage, and the ranks that gave none in time.

    `timeout` returns seconds, and may shrink during the wait.
    """
    others, usages = set(range(1, mailbox.size)), {}
    mailbox.post(sorted(others), Stop(), Tag.CONTROL)

    def all_have_answered() -> bool:
        for rank, message in _drain(mailbox):
            if isinstance(message, StopConfirmed):
                usages[rank] = message.usage
        return mailbox.is_clear() and others <= usages.keys() | mailbox.dead

    started = time.monotonic()
    _wait(lambda: all_have_answered() or time.monotonic() - started > timeout(), mailbox)
    return usages, sorted(others - usages.keys() - mailbox.dead)


def release(mailbox: Mailbox, outcome: Release) -> None:
    mailbox.post(range(1, mailbox.size), outcome, Tag.CONTROL)
    wait_for(mailbox.is_clear)


def confirm_stop(mailbox: Mailbox, usage: dict[str, Any]) -> Release:
    """Runs on every other rank, once it has been told to stop."""

    def has_sent_all() -> bool:
        list(_drain(mailbox))
        return mailbox.is_clear()

    def released() -> Release | None:
        messages = [message for _, message in _drain(mailbox) if isinstance(message, Release)]
        return Release(None) if LEADER in mailbox.dead else next(iter(messages), None)

    _wait(has_sent_all, mailbox)
    mailbox.post([LEADER], StopConfirmed(usage), Tag.CONTROL)
    outcome = _wait(released, mailbox)
    assert outcome is not None
    wait_for(mailbox.is_clear)
    return outcome


def _wait(poll: Callable[[], T | None], mailbox: Mailbox) -> T | None:
    return wait_for(poll, sleep_for=lambda waited: sleep_after(min(waited, mailbox.move_large())))


def _drain(mailbox: Mailbox) -> Iterator[tuple[int, Any]]:
    """Yields the control messages. Others are received unread, so that their senders can finish."""
    for tag in Tag:
        while transfer := mailbox.fetch(tag):
            if tag == Tag.CONTROL and wait_for(lambda: mailbox.is_over(transfer), 5):
                yield transfer.rank, mailbox.read(transfer)
    while not mailbox.move_large():
        pass
    mailbox.is_clear()  # which takes in the pieces behind each head
