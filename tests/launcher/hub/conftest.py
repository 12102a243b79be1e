import pytest

from tests.support.server import TIMEOUT_S


@pytest.fixture
def env(hub, tmp_path):
    unset = (
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "TRANSFORMERS_OFFLINE",
        "HF_TOKEN",
        "HF_API_TOKEN",
    )
    patient = dict.fromkeys(("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"), TIMEOUT_S)
    return {**dict.fromkeys(unset), **patient, "HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "no_proxy": "127.0.0.1"}
