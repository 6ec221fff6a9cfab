"""Packs the agent with this machine's own Python. DB12's score depends on the one that runs it."""

import gzip
import hashlib
import json
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from batchyard.archive import archive

_AGENT = Path(__file__).with_name("agent.py")
_PACKAGE = _AGENT.parent.parent
# Some modules are imported only at their first use.
_LIST = """import sys
sys.path += sys.argv[1:]
import agent, json, encodings.ascii, encodings.idna, encodings.latin_1, encodings.utf_8
files = [getattr(each, "__file__", None) for each in list(sys.modules.values())]
print(json.dumps([sys.path, list(filter(None, files))]))
"""
_OWN = """export PYTHONHOME="$PWD" PYTHONPATH="$PWD/lib"
./loader --library-path "$PWD/shared" ./python -S -s -B -X utf8 lib/agent.py"""
_THE_NODES = """command -v python3 >/dev/null || { echo "it needs python3, as ours cannot run there" >&2; exit 1; }
python3 -B lib/agent.py"""


@dataclass(frozen=True)
class Packed:
    archive: bytes
    command: str
    mark: str  # the same for the same build of Python; empty for the node's own


def _libraries(programs: list[Path]) -> dict[str, Path]:
    text = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    found = {
        f"shared/{Path(name).name}": Path(path) for name, path in re.findall(r"^\t(\S+) => (/.*) \(0x", text, re.M)
    }
    return found | {"loader": Path(re.findall(r"(/\S*/ld-\S+) \(0x", text)[0])}


@cache
def packed() -> Packed:
    spec = find_spec("db12")
    assert spec and spec.origin
    db12 = Path(spec.origin).parent
    files = {"lib/agent.py": _AGENT} | {f"lib/db12/{name}": db12 / name for name in ("__init__.py", "benchmark.py")}
    files |= {f"lib/batchyard/{name}": _PACKAGE / name for name in ("__init__.py", "streams.py")}
    command, mark = _THE_NODES, ""
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        python = Path(sys.executable).resolve()
        places = _PACKAGE.parent, db12.parent, _AGENT.parent
        listing = subprocess.check_output([python, "-I", "-S", "-B", "-c", _LIST, *places])
        folders, modules = (list(map(Path, names)) for names in json.loads(listing))
        for module in modules:
            top = max((folder for folder in folders if module.is_relative_to(folder)), key=lambda path: len(path.parts))
            files[f"lib/{module.relative_to(top)}"] = module
        files |= {"python": python, **_libraries([python, *(each for each in modules if each.suffix == ".so")])}
        core = [file.read_bytes() for name, file in files.items() if re.match("python|shared/libpython", name)]
        command, mark = _OWN, hashlib.sha256(b"".join(core)).hexdigest()[:8]
    pieces = archive((name, file.read_bytes(), 0o700) for name, file in files.items())
    return Packed(gzip.compress(b"".join(pieces), 1), command, mark)
