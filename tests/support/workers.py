"""Calls in another process. Triton decides once, at its import, whether it compiles or interprets."""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager


def _call(name, arguments, options):
    return pkgutil.resolve_name(name)(*arguments, **options)


def _forget_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


@contextmanager
def worker():
    """Gives `submit("module:function", ...)`, which returns a future."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _forget_interpreter)
    try:
        yield lambda name, *arguments, **options: pool.submit(_call, name, arguments, options)
    finally:
        pool.shutdown(cancel_futures=True)
