"""Replaces a host key that travelled in user data, where the cloud and every job on the machine can read it.

The machine makes its lasting key itself. It shows both until the new one is in its tags, so a run may be killed at any
step.
"""

from batchyard.model.errors import BatchyardError
from batchyard.model.keys import public_key
from batchyard.ssh.link import Link

_LASTING, _PROVISIONAL = "/etc/ssh/ssh_host_ed25519_key", "/etc/ssh/ssh_host_ecdsa_key"
_CONFIG = "/etc/ssh/batchyard.d/first-contact.conf"
# A baked image's sshd shows only the lasting key, unless it is told of the other.
PROVISIONAL_FILES = {_CONFIG: f"HostKey {_PROVISIONAL}\n"}

RELOAD = "systemctl reload ssh 2>/dev/null || systemctl reload sshd"
_MAKE = f"""
[ -s {_LASTING}.pub ] || {{ rm -f {_LASTING}; ssh-keygen -q -t ed25519 -N '' -C '' -f {_LASTING}; }}
/usr/sbin/sshd -T 2>/dev/null | grep -qx 'hostkey {_LASTING}' ||
    sed -i -e '1i HostKey {_LASTING}' -e '1i HostKey {_PROVISIONAL}' /etc/ssh/sshd_config
sync -f /etc/ssh
{RELOAD}
cat {_LASTING}.pub
"""


def lasting_key(link: Link) -> str:
    """Have the machine show a key of its own, and give the public half."""
    try:
        return " ".join(public_key(link.script(_MAKE, "make a host key of its own")).split()[:2])
    except ValueError as error:
        raise BatchyardError(f"{link.name}: {_LASTING}.pub is {error}") from None


def retire_provisional_key(link: Link) -> None:
    link.script(f"rm -f {_CONFIG} {_PROVISIONAL} {_PROVISIONAL}.pub", "delete its first host key")
