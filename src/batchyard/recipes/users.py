"""Accounts that are the same on every node."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, RootModel

from batchyard.model.keys import PublicKey
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import ACCOUNT, Command, Package, User
from batchyard.model.schema import matching
from batchyard.model.view import PROOF_USER, NodeView
from batchyard.recipes.ssh import authorized_keys

# Accounts and groups of the base system and of the shipped recipes. A user of such a name would get their rights.
_TAKEN = """
    root daemon bin sys sync games man lp mail news uucp proxy www-data backup list irc nobody nogroup adm tty disk kmem
    dialout fax voice cdrom floppy tape sudo audio dip operator src shadow utmp video sasl plugdev staff users input kvm
    render sgx sshd messagebus dnsmasq statd munge slurm ganglia ssl-cert
    apache chrony condor cvmfs dask gluster squid xrootd wheel
"""
_PACKAGED_SHELLS = ("csh", "fish", "ksh", "tcsh", "zsh")


def _free(name: str) -> str:
    if name in (*_TAKEN.split(), PROOF_USER) or name.startswith(("_", "systemd-")):
        raise ValueError(f'the name "{name}" belongs to the system')
    return name


UserName = Annotated[
    str, matching(ACCOUNT, "a user name of up to 32 lower-case letters and digits"), AfterValidator(_free)
]


class Account(Attributes):
    keys: tuple[PublicKey, ...] = Field(default=(), description="SSH public keys that may log in as this user.")
    uid: int | None = Field(default=None, ge=1000, lt=2**31, description="With none, the next free one from 10000.")
    shell: Annotated[str, matching(r"(/[\w.+-]+)+", "the path of a shell")] = Field(
        default="/bin/bash", description="csh, fish, ksh, tcsh and zsh are installed when named."
    )


class Settings(RootModel[dict[UserName, Account]]):
    model_config = ConfigDict(frozen=True, defer_build=True)


@recipe("users", Settings)
def users(node: NodeView, settings: Settings) -> Yields:
    for name, account in settings.root.items():
        yield User(name, uid=account.uid, shell=account.shell)
        if account.keys:
            yield authorized_keys(name, account.keys)
    for shell in sorted({account.shell for account in settings.root.values()} - {"/bin/bash", "/bin/sh"}):
        if (name := shell.rpartition("/")[2]) in _PACKAGED_SHELLS:
            yield Package(name)
        missing = f"echo 'nobody can log in with {shell}, as it is not installed'; false"
        yield Command(f"find the shell {shell}", run=missing, unless=f"test -x {shell}")
    yield User(PROOF_USER, shell="/usr/sbin/nologin")
