import os
import shutil

import pytest


def find_program(name):
    """The path of a program that a test needs. Its absence skips the test, but fails CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
