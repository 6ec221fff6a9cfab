"""The ordinary pyinfra deploys that roles name."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from batchyard.converge.compare import Change
from batchyard.converge.target import Target
from batchyard.model.errors import BatchyardError, InputError, unknown
from batchyard.project.files import run_python, users_code


@cache
def load_deploys(folder: Path, names: tuple[str, ...]) -> list[tuple[Path, Callable[[], object]]]:
    found = []
    for name in names:
        path, _, function = name.rpartition(":")
        if not (file := folder / path).is_file():
            raise InputError(f'a role names the deploy "{name}", but there is no file {file}')
        functions = {key: value for key, value in run_python(file).items() if callable(value)}
        if function not in functions:
            raise InputError(f"{path}: {unknown('deploy', function, functions)}")
        found.append((file, functions[function]))
    return found


def run_deploys(target: Target, folder: Path, names: tuple[str, ...], *, execute: bool) -> list[Change]:
    changes = []
    for file, deploy in load_deploys(folder, names):
        from batchyard.converge.operations import run_deploy  # pyinfra is slow to import

        with users_code(file, passing=BatchyardError):
            changes += [
                Change(f"operation {name}", "run") for name in run_deploy(target, deploy, folder, execute=execute)
            ]
    return changes
