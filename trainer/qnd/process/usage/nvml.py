"""How busy and how full this task's GPUs are, from NVIDIA's driver."""

import os
import statistics
from contextlib import suppress
from typing import Any

import pynvml


class GpuReader:
    """Without a driver it reads nothing. TensorFlow has its own words for that."""

    def __init__(self) -> None:
        self._devices: list[Any] = []
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # A container sees only its own. A local task is told which are its own.
            if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
                chosen = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
            self._devices = [_device(name.strip()) for name in chosen.split(",") if name]

    def read(self) -> tuple[float | None, int | None]:
        """Their mean share of time at work in the last moment, and the bytes on the fullest."""
        shares, sizes = [], []
        for device in self._devices:
            with suppress(pynvml.NVMLError):  # A MIG slice does not tell.
                shares.append(pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100)
            with suppress(pynvml.NVMLError):
                sizes.append(pynvml.nvmlDeviceGetMemoryInfo(device).used)
        return statistics.fmean(shares) if shares else None, max(sizes, default=None)


def _device(name: str) -> Any:
    if name.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)
