"""Makes an engine's Python importable from its wheel, without its compiled kernels or its server's packages."""

import sys
import zipfile
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

from wheels import WHEELS, pins, wheel_of

OF_SERVERS = """
    aiohttp blake3 cbor2 cloudpickle cpuinfo einops fastapi jsonschema llguidance loguru meteorjson openai
    partial_json_parser prometheus_client pybase64 referencing sentencepiece setproctitle starlette tvm_ffi uvicorn
    uvloop zmq"""


class Absent(MagicMock):
    """Can be subclassed, and used in annotations."""

    def __mro_entries__(self, bases):
        return (type("Absent", (), {"__init_subclass__": classmethod(lambda cls, **_: None)}),)


class StandIns:
    """An importer that makes a mock of each of these modules, and of all inside them."""

    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if any(f"{name}.".startswith(f"{each}.") for each in self.names) else None

    def create_module(self, spec):
        return Absent(__name__=spec.name, __all__=[], __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


def unpack(project, listing):
    """Once, into build/engines/, where Python also keeps what it compiles."""
    folder = WHEELS / f"{project}-{pins(listing)[project]}"
    if not folder.exists():
        with zipfile.ZipFile(wheel_of(project, listing)) as wheel:
            names = [name for name in wheel.namelist() if name.endswith((".py", ".h", ".cuh", ".json", "/METADATA"))]
            wheel.extractall(folder.with_name("unpacking"), names)
        folder.with_name("unpacking").rename(folder)
    sys.path.append(str(folder))


def make_importable(engine, absent):
    """Returns whether it took stand-ins for the modules `absent`. An engine that is installed is used as it is."""
    if sys.version_info < (3, 11):
        pytest.skip(f"{engine} needs Python 3.11", allow_module_level=True)
    for name in ("cachetools", "msgspec", "pydantic", "torchvision", "transformers"):
        pytest.importorskip(name)
    if find_spec(engine) is not None:
        return False
    try:
        unpack(engine, "engines.txt")
        unpack("compressed_tensors", "quantizers.txt")
    except pytest.skip.Exception as error:
        pytest.skip(error.msg, allow_module_level=True)
    # transformers would take a stand-in for a package that it can use.
    import transformers.modeling_utils  # noqa: F401

    # The engine's own modules are hidden. Other packages get a stand-in only if they are not installed.
    sys.meta_path.insert(0, StandIns([name for name in absent.split() if name.startswith(f"{engine}.")]))
    sys.meta_path.append(StandIns([*OF_SERVERS.split(), *absent.split()]))
    return True
