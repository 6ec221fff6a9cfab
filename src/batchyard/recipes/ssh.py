"""A hardened sshd, and the administrators' keys."""

from batchyard.model.checks import Listening
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import File, Service, Template
from batchyard.model.view import NodeView


def authorized_keys(user: str, keys: tuple[str, ...]) -> File:
    return File(f"/etc/ssh/authorized_keys/{user}", "".join(f"{key}\n" for key in keys))


@recipe("ssh")
def ssh(node: NodeView, settings: Attributes) -> Yields:
    config = Template(
        "/etc/ssh/sshd_config",
        "ssh/sshd_config.j2",
        validate='mkdir -p /run/sshd && /usr/sbin/sshd -t -f "$1"',
        phase="install",
    )
    yield config
    yield Service(debian="ssh", el="sshd", restart_on=[config], phase="install")
    yield authorized_keys("root", node.cluster.admin_keys)
    yield Listening(22)
