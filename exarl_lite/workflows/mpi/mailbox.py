"""Whole messages over MPI, never blocking, and surviving dead ranks where MPI does (ULFM)."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.trajectory import Array
from exarl_lite.workflows.mpi import wire


class Tag(enum.IntEnum):
    WORK = 0  # orders and reports
    LEARNERS = 1  # among learners
    ENV = 2  # among the ranks of an env
    ALARM = 3  # read whatever else the rank is waiting for


class Transfer(NamedTuple):
    """A message on its way to or from `rank`."""

    rank: int
    tag: int
    request: Any
    buffer: Array


class Mailbox:
    """Sends are synchronous, so once `is_clear` no message of this rank's is left unread."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self.rank: int = comm.rank
        self.size: int = comm.size
        self.dead: set[int] = set()
        self._comm, self._mpi, self._status = comm, MPI, MPI.Status()
        self._open: list[Transfer] = []

    def post(self, ranks: Iterable[int], message: Any, tag: Tag) -> list[Transfer]:
        buffer = wire.encode(message)
        words = buffer.view(np.uint64)  # MPI counts in 31 bits, which is 16 GB of these
        started = (
            Transfer(rank, tag, self._try(self._comm.Issend, words, rank, tag), buffer)
            for rank in ranks
            if rank not in self.dead
        )
        transfers = [transfer for transfer in started if transfer.request is not None]
        self._open += transfers
        return transfers

    def fetch(self, tag: Tag | None, source: int | None = None) -> Transfer | None:
        """Begin to receive a message, if one has arrived. None stands for any tag or source."""
        mpi, status = self._mpi, self._status
        wanted = mpi.ANY_SOURCE if source is None else source, mpi.ANY_TAG if tag is None else tag
        if not self._try(self._comm.Iprobe, *wanted, status):
            return None
        words = np.empty(status.Get_count(mpi.UINT64_T), np.uint64)
        if (request := self._try(self._comm.Irecv, words, status.source, status.tag)) is None:
            return None
        self._open.append(Transfer(status.source, status.tag, request, words.view(np.uint8)))
        return self._open[-1]

    def is_over(self, transfer: Transfer) -> bool:
        """It is complete, or its other end is dead."""
        return bool(self._try(transfer.request.Test)) or transfer.rank in self.dead

    def read(self, transfer: Transfer) -> Any:
        """The message of a transfer that is over; None if its sender has died."""
        self._open = [other for other in self._open if other is not transfer]
        return None if transfer.rank in self.dead else wire.decode(transfer.buffer)

    def is_clear(self) -> bool:
        self._open = [transfer for transfer in self._open if not self.is_over(transfer)]
        return not self._open

    def _try(self, call: Any, *arguments: Any) -> Any:
        """None if MPI answers that a rank has died."""
        try:
            return call(*arguments)
        except self._mpi.Exception as error:
            if not is_a_death(error):
                raise
        self._comm.Ack_failed()
        failed, everyone = self._comm.Get_failed(), self._comm.Get_group()
        self.dead.update(failed.Translate_ranks(None, everyone))
        return None


def is_a_death(error: Any) -> bool:
    from mpi4py import MPI

    return error.Get_error_class() in (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING)
