"""What recipes ask of SELinux, on the nodes that have it. Files in their usual places need nothing here."""

from batchyard.model.resources import Command, Package, Resource
from batchyard.model.view import NodeView

_OFF = "! selinuxenabled"


def selinux_allows(boolean: str) -> list[Command]:
    unless = f"{_OFF} || getsebool {boolean} | grep -q 'on$'"
    return [Command(f"turn on SELinux's {boolean}", run=f"setsebool -P {boolean} on", unless=unless)]


def labelled(node: NodeView, folder: str, kind: str) -> list[Resource]:
    """`kind` is a type, or the folder whose labels this one is to have. The rule outlasts a relabelling."""
    if node.os.family != "el":
        return []
    rule = f"-e {kind} {folder}" if kind.startswith("/") else f"-t {kind} '{folder}(/.*)?'"
    run = f"semanage fcontext -a {rule} 2>/dev/null || semanage fcontext -m {rule}\nrestorecon -RF {folder}"
    rules = "/etc/selinux/*/contexts/files/file_contexts"
    known = f"grep -qs '^{folder}[ (]' {rules}.local {rules}.subs"
    return [
        Package("policycoreutils-python-utils"),
        Command(f"label {folder}", run=run, unless=f"{_OFF} || {{ {known} && matchpathcon -qV {folder}; }}"),
    ]
