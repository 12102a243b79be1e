"""Checks that end badly, in a module that their own process can import."""

import os

from benchmarks.gpu_check.scale import Finding


def raises(setup):
    yield Finding("begun")
    raise ZeroDivisionError


def dies(setup):
    yield Finding("begun")
    os._exit(3)
