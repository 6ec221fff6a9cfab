"""What recipes ask of SELinux, on the nodes that have it."""

from batchyard.model.resources import Command


def selinux_allows(boolean: str) -> list[Command]:
    unless = f"! selinuxenabled || getsebool {boolean} | grep -q 'on$'"
    return [Command(f"turn on SELinux's {boolean}", run=f"setsebool -P {boolean} on", unless=unless)]
