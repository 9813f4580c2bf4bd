import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real datasets that PYG_SETS_TEST_DATA names."""
    folder = os.environ.get("PYG_SETS_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set PYG_SETS_TEST_DATA")
    return Path(folder)
