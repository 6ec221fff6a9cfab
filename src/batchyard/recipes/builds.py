"""What recipes share to build software from a git tag, and to put it in every job's environment."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BeforeValidator

from batchyard.model.resources import Build, Resource, Template
from batchyard.model.schema import matching

_CMAKE = "/usr/local/libexec/build-with-cmake"


def _as_cmake_reads_it(value: object) -> object:
    return ("ON" if value else "OFF") if isinstance(value, bool) else str(value) if isinstance(value, int) else value


Version = Annotated[str, matching(r"\w[\w.+-]{0,63}", "a version or a tag")]
PackageName = Annotated[str, matching(r"\w[\w.+-]*", "the name of a package")]
CMakeOptions = dict[
    Annotated[str, matching(r"\w+(:[A-Z]+)?", "a CMake variable, without -D")],
    Annotated[str, BeforeValidator(_as_cmake_reads_it)],
]


def cmake_build(
    path: str, url: str, tag: str, options: Mapping[str, str], *, makes: str, using: Sequence[Resource], first: str = ""
) -> Build:
    """`first` is shell that sets the build's environment."""
    call = shlex.join([_CMAKE, url, tag, *(f"-D{name}={value}" for name, value in sorted(options.items()))])
    script = Template(_CMAKE, "builds/cmake.sh.j2", mode=0o755)
    return Build(path, run=f"{first}\n{call}", makes=makes, using=[*using, script])


def environment(order: int, name: str, /, **values: object) -> Template:
    """Shell that logins read, and that each batch system reads for every job. It may be read twice."""
    return Template(f"/etc/profile.d/batchyard-{order}-{name}.sh", f"{name}/environment.j2", **values)
