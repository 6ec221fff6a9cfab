"""Slurm's record of jobs and its fair share: slurmdbd, over a MariaDB that has no port and no password."""

from batchyard.model.accounts import PROOF_USER
from batchyard.model.checks import Listening, Reserved, Succeeds
from batchyard.model.recipe import Yields, recipe
from batchyard.model.resources import Command, Directory, File, Package, Service, Template
from batchyard.model.schema import MIB
from batchyard.model.view import STATE, NodeView
from batchyard.recipes import sssd
from batchyard.recipes.repeating import repeating
from batchyard.recipes.selinux import labelled
from batchyard.recipes.slurm_settings import Account, Settings

PORT = 6819
_DATABASE = f"{STATE}/mariadb"
_SCRIPT = "/usr/local/sbin/batchyard-slurm-accounts"
_OTHERS = "others"
_FIND = """while read -r kind name; do
    getent "$kind" "$name" >/dev/null || { echo "no user or group is named $name, here or in a directory"; exit 1; }
done"""


@recipe("slurm.database", Settings)
def database(node: NodeView, settings: Settings) -> Yields:
    if not settings.accounting:
        return
    folder = node.os.pick(debian="/etc/mysql/mariadb.conf.d", el="/etc/my.cnf.d")
    start = Template(f"{folder}/batchyard.sql", "slurm/mariadb.sql.j2")
    config = Template(
        f"{folder}/zz-batchyard.cnf",
        "slurm/mariadb.cnf.j2",
        data=_DATABASE,
        start=start.name,
        cache=node.memory // 8 // MIB,
    )
    units = [
        Template(
            f"/etc/systemd/system/{unit}.service.d/accounting.conf",
            f"slurm/{unit}-unit.conf.j2",
            data=_DATABASE,
            phase="install",
        )
        for unit in ("mariadb", "slurmdbd", "slurmctld")
    ]
    yield from (Package("mariadb-server"), Package(debian="slurmdbd", el="slurm-slurmdbd"), start, config, *units)
    yield Directory(_DATABASE, owner="mysql", group="mysql", mode=0o700, recursive=True)
    yield from labelled(node, _DATABASE, "mysqld_db_t")
    daemon = Template("/etc/slurm/slurmdbd.conf", "slurm/slurmdbd.conf.j2", owner="slurm", group="slurm", mode=0o600)
    yield from (daemon, Service("mariadb", restart_on=[start, config]), Service("slurmdbd", restart_on=[daemon]))
    yield from (Listening(PORT), Reserved(PORT, "slurm"))


def _known_names(settings: Settings) -> Yields:
    """Slurm takes a mistyped name without a word."""
    accounts = settings.accounting.accounts.values() if settings.accounting else ()
    rows = [f"group {group}" for each in (*settings.queues.values(), *accounts) for group in each.groups]
    if rows := [*rows, *(f"passwd {user}" for account in accounts for user in account.users)]:
        yield (names := File("/etc/batchyard/slurm-names", "".join(f"{row}\n" for row in dict.fromkeys(rows))))
        yield Command("find the users and groups that slurm names", run=f"{_FIND} <{names.name}", on_change=[names])


@recipe("slurm.accounts", Settings)
def accounts(node: NodeView, settings: Settings) -> Yields:
    yield from _known_names(settings)
    if not settings.accounting:
        return
    declared = {**settings.accounting.accounts}
    declared.setdefault(_OTHERS, Account())
    rows = [f"account:{name}:{account.share}" for name, account in declared.items()]
    for name, account in declared.items():
        rows += [
            *(f"user:{name}:{user}" for user in account.users),
            *(f"group:{name}:{each}" for each in account.groups),
        ]
    rows += [f"else:{_OTHERS}:{user}" for user in (*node.settings["users"].root, PROOF_USER)]
    rows += [f"elsegroup:{_OTHERS}:{group}" for group in node.settings["sssd"].allowed_groups]
    listing = File("/etc/batchyard/slurm-accounts", "".join(f"{row}\n" for row in rows))
    yield from (listing, Template(_SCRIPT, "slurm/accounts.sh.j2", mode=0o755, phase="install"))
    call = f"{_SCRIPT} apply {node.cluster.name}"
    if directory := sssd.settings_file(node):
        # Its members come and go by themselves, which is no drift. Nor must an outage look like one.
        yield Command("give Slurm its accounts", run=call, on_change=[listing, directory])
        yield from repeating("slurm-accounts", "Gives the directory's new users their accounts in Slurm", call, 120)
    else:
        yield Command("give Slurm its accounts", run=call, unless=call.replace("apply", "check"), on_change=[listing])
    yield Succeeds(
        "slurmdbd knows the cluster", f"sacctmgr -nP show cluster format=cluster | grep -x {node.cluster.name}"
    )
