"""Whole messages over MPI. No call blocks, and dead ranks are survived where MPI can (ULFM).

Over TCP, a large message moves only while both ends call MPI, which reports no progress. So a
message is sent as a small head and then pieces. A finished piece shows that the other end is
polling too, so it pays to go on without a sleep.
"""

from __future__ import annotations

import enum
import math
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from exarl_lite.trajectory import Array
from exarl_lite.workflows.mpi import wire

# Sizes are in words of 8 bytes, so MPI's 31-bit counts allow 16 GB.
_HEAD, _SMALLEST_PIECE = 480, 1 << 14
_MOST_PIECES = 16
_TAGS_OF_PIECES = range(16, 32767)  # MPI promises no more
# A piece that takes longer than this latency and rate allow is taken to have stalled.
_LATENCY, _BYTES_PER_SECOND = 0.001, 1e8
_UNFINISHED: set[Transfer] = set()  # with dead ranks; MPI may still write to their buffers


class Tag(enum.IntEnum):
    WORK = 0  # orders and reports
    LEARNERS = 1  # among learners
    ENV = 2  # among the ranks of an env
    CONTROL = 3  # failures, heartbeats and stops, which are read during every wait


class Transfer:
    """A message on its way to or from `rank`. Its head begins with its size and its pieces' tag."""

    def __init__(self, rank: int, tag: int, head: Array, words: Array | None) -> None:
        self.rank, self.tag, self.head = rank, tag, head
        self.words = words  # None until the head has been received
        self.requests: deque[Any] = deque()
        self.next_piece_due = -math.inf

    def pieces(self) -> list[Array]:
        assert self.words is not None
        size = max(_SMALLEST_PIECE, -(-len(self.words) // _MOST_PIECES))
        return [self.words[start : start + size] for start in range(_HEAD, len(self.words), size)]


class Mailbox:
    """Sends are synchronous, so once `is_clear` no message of this rank's is left unread."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self.rank: int = comm.rank
        self.size: int = comm.size
        self.dead: set[int] = set()
        self.large: set[Transfer] = set()  # unfinished transfers that have pieces
        self._comm, self._mpi, self._status = comm, MPI, MPI.Status()
        self._open: set[Transfer] = set()  # MPI needs their buffers
        self._posted = 0  # large messages

    def post(self, ranks: Iterable[int], message: Any, tag: Tag) -> list[Transfer]:
        words = wire.encode(message).view(np.uint64)
        self._posted += len(words) > _HEAD
        tag_of_pieces = _TAGS_OF_PIECES[self._posted % len(_TAGS_OF_PIECES)]
        head = np.concatenate([np.array([len(words), tag_of_pieces], np.uint64), words[:_HEAD]])
        transfers = [Transfer(rank, tag, head, words) for rank in ranks if rank not in self.dead]
        for transfer in transfers:
            self._start(self._comm.Issend, transfer, head, tag)
            self._start_pieces(self._comm.Issend, transfer)
        return transfers

    def fetch(self, tag: Tag) -> Transfer | None:
        """Begin to receive a message, if one has arrived."""
        status = self._status
        if not self._try(self._comm.Iprobe, self._mpi.ANY_SOURCE, tag, status):
            return None
        head = np.empty(status.Get_count(self._mpi.UINT64_T), np.uint64)
        self._start(
            self._comm.Irecv, transfer := Transfer(status.source, tag, head, None), head, tag
        )
        return transfer if transfer.requests else None

    def is_over(self, transfer: Transfer) -> bool:
        """Whether it is complete or its other end is dead. Each call advances it."""
        requests, moved = transfer.requests, False
        while requests and transfer.rank not in self.dead and self._try(requests[0].Test):
            requests.popleft()
            moved = True
            if transfer.words is None:
                transfer.words = np.empty(int(transfer.head[0]), np.uint64)
                transfer.words[:_HEAD] = transfer.head[2:]
                self._start_pieces(self._comm.Irecv, transfer)
        if not requests or transfer.rank in self.dead:
            if requests:
                _UNFINISHED.add(transfer)
            self._open.discard(transfer)
            self.large.discard(transfer)
            return True
        if moved:
            seconds = _LATENCY + transfer.pieces()[0].nbytes / _BYTES_PER_SECOND
            transfer.next_piece_due = time.monotonic() + seconds
        return False

    def read(self, transfer: Transfer) -> Any:
        """The message of a transfer that is over; None if its sender has died."""
        if transfer.rank in self.dead or transfer.words is None:
            return None
        return wire.decode(transfer.words.view(np.uint8))

    def move_large(self) -> float:
        """Advances the large transfers. Returns the seconds for which all have been stalled."""
        due = [x.next_piece_due for x in list(self.large) if not self.is_over(x)]
        return max(0.0, time.monotonic() - max(due, default=-math.inf))

    def is_clear(self) -> bool:
        for transfer in list(self._open):
            self.is_over(transfer)
        return not self._open

    def _start(self, call: Any, transfer: Transfer, words: Array, tag: int) -> None:
        if (request := self._try(call, words, transfer.rank, tag)) is not None:
            transfer.requests.append(request)
            self._open.add(transfer)

    def _start_pieces(self, call: Any, transfer: Transfer) -> None:
        for piece in transfer.pieces():
            self._start(call, transfer, piece, int(transfer.head[1]))
            self.large.add(transfer)

    def _try(self, call: Any, *arguments: Any) -> Any:
        """Returns None if MPI answers that a rank has died."""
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
