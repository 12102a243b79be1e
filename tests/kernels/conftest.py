import pytest
import torch


@pytest.fixture(autouse=True)
def one_torch_thread():
    """torch's threads would spin against the kernels' own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
