import contextlib
import functools

import pytest

from tests.stacks import judges
from tests.training.conftest import _one_thread  # noqa: F401


@pytest.fixture(scope="session")
def judge_of():
    """``judge_of("swift")`` starts that stack once, since importing it takes many seconds."""
    with contextlib.ExitStack() as started:
        yield functools.cache(lambda stack: started.enter_context(judges.start(stack)))


@pytest.fixture
def judge(request, judge_of):
    """The stack that the test's parameter names."""
    return judge_of(request.param)
