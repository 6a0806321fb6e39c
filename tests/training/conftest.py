import pytest
import torch

from tests.training.two_steps import training_loop


@pytest.fixture(autouse=True)
def _one_thread():
    """Tests run side by side, one to a core, where torch's idle threads would spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def train():
    with training_loop() as start:
        yield start
