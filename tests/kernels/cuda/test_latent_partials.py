"""Latent attention under the interpreter, where the shared cases do not reach."""

import pytest

from tests.support.workers import worker

pytestmark = pytest.mark.triton


def test_it_keeps_its_bits_without_room_for_partial_sums():
    with worker() as submit:
        submit("tests.support.interpreter:check_full_latent_partials").result()
