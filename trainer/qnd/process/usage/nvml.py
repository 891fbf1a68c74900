"""How busy and how full this task's GPUs are, from NVIDIA's driver."""

import os
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml


class GpuReader:
    """Without a driver it reads nothing. TensorFlow has its own words for that."""

    def __init__(self) -> None:
        self._devices: list[Any] = []
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            cards = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
            # A container sees only its own. A local task is told which are its own.
            if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
                self._devices = cards
                return
            # As for CUDA, the list ends at a name that is no device's.
            for name in chosen.split(","):
                self._devices.append(_device(name.strip(), cards))

    def read(self) -> tuple[float | None, int | None]:
        """Their mean share of time at work in the last moment, and the bytes on the fullest."""
        shares, sizes = [], []
        for device in self._devices:
            with suppress(pynvml.NVMLError):  # A MIG slice does not tell.
                shares.append(pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100)
            with suppress(pynvml.NVMLError):
                # The first version counts what the driver keeps for itself as used.
                sizes.append(pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2).used)
        return statistics.fmean(shares) if shares else None, max(sizes, default=None)


def _device(name: str, cards: Sequence[Any]) -> Any:
    if name.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    # CUDA takes the start of a UUID, and the driver only a whole one.
    meant = [card for card in cards if pynvml.nvmlDeviceGetUUID(card).startswith(name)]
    return meant[0] if name and len(meant) == 1 else pynvml.nvmlDeviceGetHandleByUUID(name)
