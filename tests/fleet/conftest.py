import contextlib

import pytest

from tests.fleet.page import Page


@pytest.fixture(params=["vllm-router", "smg"])
def router(request):
    return request.param


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Page(stack, tmp_path_factory.mktemp("fleet"))


@pytest.fixture(scope="module")
def workers(page, tiny_model):
    return page.launch("chat", tiny_model)
