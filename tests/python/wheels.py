"""Other projects' wheels, which scripts/test-python downloads to build/engines/."""

import os
import sys
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from unittest.mock import MagicMock

import pytest

TESTS = Path(__file__).parent
WHEELS = Path(os.environ.get("DG_TEST_BUILD_DIR", TESTS.parents[1] / "build")) / "engines"


def pins(listing):
    return dict(line.split("==") for line in (TESTS / listing).read_text().splitlines() if not line.startswith("#"))


def wheel_of(project, listing):
    """Skips the test if it was not downloaded."""
    for wheel in WHEELS.glob(f"{project}-{pins(listing)[project]}-*.whl"):
        return wheel
    pytest.skip(f"{project} is missing: pip download --no-deps --dest build/engines -r tests/python/{listing}")


class Mocks:
    """An importer that makes a mock of each module of the packages `roots`, unless it matches a pattern of `real`."""

    def __init__(self, wheel, roots, real):
        self.wheel, self.roots, self.real = wheel, roots, real

    def covers(self, name):
        return name.partition(".")[0] in self.roots

    def find_spec(self, name, path, target=None):
        if not self.covers(name):
            return None
        is_real = any(fnmatch(name, pattern) for pattern in self.real)
        return PathFinder.find_spec(name, path) if is_real else ModuleSpec(name, self)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __all__=[], __path__=[str(self.wheel / spec.name.replace(".", "/"))])

    def exec_module(self, module):
        pass


@contextmanager
def part_of(project, real, mocked=()):
    """Makes the modules `real` of a quantizer importable. Its others, and the packages `mocked`, are mocks."""
    wheel = wheel_of(project, "quantizers.txt")
    mocks = Mocks(wheel, {real[0].partition(".")[0].rstrip("*"), *mocked}, real)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(filter(mocks.covers, sys.modules)):
            patch.delitem(sys.modules, name)
        patch.setattr(sys, "path", [str(wheel), *sys.path])
        patch.setattr(sys, "meta_path", [mocks, *sys.meta_path])
        try:
            yield
        finally:
            for name in list(filter(mocks.covers, sys.modules)):
                del sys.modules[name]
