"""Adds up arrays over all tasks, each of which has a connection to the next one.

TensorFlow's own ring packs each tensor into two nested messages, which costs three times the CPU.
"""

import socket
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from qnd.distributed.port import Connection

# Before each part: which sum it belongs to, and the bytes of the whole.
_HEADER = struct.Struct("<qq")
# TensorFlow takes an array without a copy if it starts at a multiple of this.
_ALIGNMENT = 64
# Up to so many bytes of all tasks together, a hop costs more than sending each array whole.
_SMALL_BYTES = 256 << 10


class Ring:
    def __init__(self, rank: int, size: int, *links: Connection) -> None:
        """The links are from the task before and to the one after. A ring of one has none."""
        self.rank, self.size, self._links = rank, size, links
        self._sender = ThreadPoolExecutor(1, "qnd-ring")
        if links:
            self._before, self._after = (each.socket for each in links)

    def sum(self, own: Any, label: int) -> Any:
        """The same bits in all tasks.

        All must give one label and size. A lost peer is an OSError, here and so in all the others.
        """
        if self.size == 1:
            return np.array(own)
        flat = np.ravel(own)
        is_small = flat.nbytes * self.size <= _SMALL_BYTES
        total = np.empty_like(flat) if is_small else _aligned_like(flat)
        add = self._add_wholes if is_small else self._add_parts
        header = _HEADER.pack(label, flat.nbytes)
        try:
            with np.errstate(all="ignore"):  # Loss scaling expects overflows.
                add(header, flat, total)
        except BaseException:
            self.abort()
            raise
        return total.reshape(np.shape(own))

    def _add_wholes(self, header: bytes, flat: Any, total: Any) -> None:
        """In half the hops: each task gets all arrays, and adds them up in the order of ranks."""
        every = np.empty([self.size, len(flat)], flat.dtype)
        every[self.rank] = flat
        for turn in range(self.size - 1):
            self._pass_on(header, every[self.rank - turn], every[self.rank - turn - 1])
        np.add(every[0], every[1], out=total)
        for each in every[2:]:
            total += each

    def _add_parts(self, header: bytes, flat: Any, total: Any) -> None:
        """In the fewest bytes: each number is added up by one task, and then passed on."""

        def part(array: Any, behind: int) -> Any:
            at = (self.rank - behind) % self.size
            return array[len(array) * at // self.size : len(array) * (at + 1) // self.size]

        for turn in range(2 * (self.size - 1)):
            coming = part(total, turn + 1)
            self._pass_on(header, part(total if turn else flat, turn), coming)
            if turn < self.size - 1:
                coming += part(flat, turn + 1)

    def abort(self) -> None:
        """From any thread: have the sum under way, and all later ones, fail in all tasks."""
        for each in self._links:
            each.abort()

    def close(self) -> None:
        self._sender.shutdown()
        for each in self._links:
            each.close()

    def _pass_on(self, header: bytes, going: Any, coming: Any) -> None:
        sending = self._start_sending([memoryview(header), going.view(np.uint8).data])
        self._receive(theirs := memoryview(bytearray(len(header))))
        if theirs != header:
            raise ValueError(
                "the tasks are adding up different tensors: all must build the same model, and "
                "take the same steps in the same order"
            )
        self._receive(coming.view(np.uint8).data)
        if sending:
            sending.result()

    def _start_sending(self, pieces: list[memoryview]) -> Future[None] | None:
        """All tasks send at once, so what the kernel has no room for is left to a thread."""
        sent = 0
        with suppress(BlockingIOError):
            sent = self._after.sendmsg(pieces, (), socket.MSG_DONTWAIT)
        if sent == sum(map(len, pieces)):
            return None

        def send_the_rest(skip: int) -> None:
            for piece in pieces:
                self._after.sendall(piece[skip:])
                skip = max(0, skip - len(piece))

        return self._sender.submit(send_the_rest, sent)

    def _receive(self, room: memoryview) -> None:
        while room:
            # In one call if it can be, since each has to wait for Python's lock.
            if not (count := self._before.recv_into(room, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            room = room[count:]


def _aligned_like(flat: Any) -> Any:
    room = np.empty(flat.nbytes + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][: flat.nbytes].view(flat.dtype)
