"""Adds up arrays over all tasks, each of which has a connection to the next one.

TensorFlow's own ring packs each tensor into two nested messages, which costs three times the CPU.
"""

import functools
import socket
import struct
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from qnd.distributed.port import Connection
from qnd.distributed.spinning import Spinner

# Before each part: which sum it belongs to, and the bytes of the whole.
_HEADER = struct.Struct("<qq")
# TensorFlow takes an array without a copy if it starts at a multiple of this.
_ALIGNMENT = 64
# Up to so many bytes of all tasks together, a hop costs more than sending each array whole.
_SMALL_BYTES = 256 << 10
_POLL_SECONDS = 0.1


class Ring:
    def __init__(self, rank: int, size: int, *links: Connection) -> None:
        """The links are from the task before and to the one after. A ring of one has none."""
        self.rank, self.size, self._links = rank, size, links
        self._sender = ThreadPoolExecutor(1, "qnd-ring")
        if links:
            self._before, self._after = (each.socket for each in links)
            self._spinner = Spinner(links[0].has_news)

    def sum(self, own: Any, label: int) -> Any:
        """The same bits in all tasks.

        All must give one label and size. A lost peer is an OSError, here and so in all the others.
        """
        if self.size == 1:
            return np.array(own)
        flat = own.ravel()
        add = self._add_wholes if flat.nbytes * self.size <= _SMALL_BYTES else self._add_parts
        try:
            with np.errstate(all="ignore"):  # Loss scaling expects overflows.
                return add(_HEADER.pack(label, flat.nbytes), flat).reshape(own.shape)
        except BaseException:
            self.abort()
            raise

    def _add_wholes(self, header: bytes, flat: Any) -> Any:
        """In half the hops: each task gets all arrays, and adds them up in the order of ranks."""
        every = [flat] * self.size
        for at in range(self.rank, self.rank - self.size + 1, -1):
            every[at - 1] = np.empty(len(flat), flat.dtype)
            self._pass_on(header, every[at], every[at - 1])
        return functools.reduce(np.add, every)

    def _add_parts(self, header: bytes, flat: Any) -> Any:
        """In the fewest bytes: each number is added up by one task, and then passed on."""

        def part(array: Any, behind: int) -> Any:
            at = (self.rank - behind) % self.size
            return array[len(array) * at // self.size : len(array) * (at + 1) // self.size]

        total = _aligned_like(flat)
        for turn in range(2 * (self.size - 1)):
            coming = part(total, turn + 1)
            self._pass_on(header, part(total if turn else flat, turn), coming)
            if turn < self.size - 1:
                coming += part(flat, turn + 1)
        return total

    def abort(self) -> None:
        """From any thread: have the sum under way, and all later ones, fail in all tasks."""
        for each in self._links:
            each.abort()

    def close(self) -> None:
        self._sender.shutdown()
        for each in self._links:
            each.close()

    def _pass_on(self, header: bytes, going: Any, coming: Any) -> None:
        """A small one runs as little code as it can, since a step has emptied all caches."""
        length, theirs = len(header) + going.nbytes, bytearray(len(header))
        try:
            sent = self._after.sendmsg((header, going), (), socket.MSG_DONTWAIT)
        except BlockingIOError:
            sent = 0
        # All tasks send at once, so what the kernel has no room for is left to a thread.
        sending = sent < length and self._sender.submit(self._send, header, going, sent)
        self._spinner.spin()
        count = self._before.recvmsg_into((theirs, coming))[0]
        if count < len(header):
            self._receive(memoryview(theirs)[count:])
        if theirs != header:
            raise ValueError(
                "the tasks are adding up different tensors: all must build the same model, and "
                "take the same steps in the same order"
            )
        if (filled := max(0, count - len(header))) < coming.nbytes:
            self._receive(coming.view(np.uint8).data[filled:])
        if sending:
            self._await_sent(sending)

    def _await_sent(self, sending: Future[None]) -> None:
        """A peer that aborts with a full buffer takes no more bytes, and so sends no reset."""
        while not wait([sending], _POLL_SECONDS).done:
            if self._links[1].has_news():
                raise ConnectionResetError
        sending.result()

    def _send(self, header: bytes, going: Any, skipped: int) -> None:
        self._after.sendall(header[skipped:])
        self._after.sendall(going.view(np.uint8).data[max(0, skipped - len(header)) :])

    def _receive(self, room: memoryview) -> None:
        while room:
            # In one call if it can be, since each has to wait for Python's lock.
            if not (count := self._before.recv_into(room, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            room = room[count:]


def _aligned_like(flat: Any) -> Any:
    room = np.empty(flat.nbytes + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][: flat.nbytes].view(flat.dtype)
