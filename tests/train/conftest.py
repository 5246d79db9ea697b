import pytest


@pytest.fixture(autouse=True)
def _quick_retries(no_waiting):
    pass
