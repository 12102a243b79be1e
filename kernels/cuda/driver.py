"""What the installed NVIDIA driver can do, which may be less than the CUDA that torch was built for."""

import logging
from ctypes import CDLL, byref, c_int
from functools import cache

import torch

log = logging.getLogger(__name__)

OLDEST_OVERLAPPING_DRIVER = 12030  # CUDA 12.3 brought the kind of edge that a dependent launch needs in a graph


def can_overlap(device: torch.device, capability: tuple[int, int]) -> bool:
    """Whether kernels may be dependent launches: see `overlap.py`. In a plain launch their waits do nothing."""
    return capability >= (9, 0) and (device.type != "cuda" or _driver_overlaps())


@cache
def _driver_overlaps() -> bool:
    version = c_int()  # stays 0 if the driver does not say
    CDLL("libcuda.so.1").cuDriverGetVersion(byref(version))
    if version.value < OLDEST_OVERLAPPING_DRIVER:
        log.info(
            "The driver is for CUDA %d.%d, so kernels do not overlap; NVIDIA driver 545 or later lets them",
            version.value // 1000, version.value % 1000 // 10,
        )  # fmt: skip
    return version.value >= OLDEST_OVERLAPPING_DRIVER
