"""The work as an Ansible playbook: Mitogen, pipelining, a fork for each node, no facts, and paramiko's key exchange."""

import json
from importlib.util import find_spec
from pathlib import Path

from batchyard.converge.target import NETWORK
from batchyard.model.resources import Command, Directory, File, Group, Link, Service, User
from peers.work import guarded
from timing import BIN, timed

SETTINGS = """[defaults]
strategy_plugins = {plugins}
strategy = mitogen_linear
forks = {forks}
timeout = 120
gathering = explicit
interpreter_python = /usr/bin/python3
display_ok_hosts = no
display_skipped_hosts = no
deprecation_warnings = no
[ssh_connection]
pipelining = yes
ssh_args = -F {ssh_config} -o KexAlgorithms=curve25519-sha256
"""
_APT = {"APT_CONFIG": f"{NETWORK.rpartition('/')[0]}/apt.conf", "SYSTEMD_OFFLINE": "1"}
_PYTHON = f". {NETWORK} && apt-get -qq update && apt-get -qq install -y --no-install-recommends python3 python3-apt"


def _task(step, uids, variables):
    changed = " or ".join(f"{name}.changed" for name in step.after)
    match each := step.resource:
        case list():
            return {"apt": {"name": each, "install_recommends": False}, "environment": _APT}
        case Group():
            return {"group": {"name": each.name, "gid": each.gid}}
        case User():
            options = {"uid": uids[each.name], "shell": each.shell, "create_home": False}
            return {"user": {"name": each.name, **options, **({"group": each.group} if each.group else {})}}
        case File():
            source = step.source.format(host="{{ inventory_hostname }}")
            return {"copy": {"src": source, "dest": each.name, **_ownership(each)}}
        case Directory():
            return {"file": {"path": each.name, "state": "directory", **_ownership(each)}}
        case Link():
            return {"file": {"path": each.name, "state": "link", "src": each.target, "force": True, "follow": False}}
        case Service():
            state = f"{{{{ 'restarted' if {changed} else 'started' }}}}" if changed else "started"
            reload = {"daemon_reload": f"{{{{ {changed} }}}}"} if changed else {}
            return {"systemd_service": {"name": each.name, "state": state, "enabled": True, **reload}}
        case Command():
            for node, (run, unless) in step.shell.items():
                texts = {"run": guarded(run, "false"), "guarded": guarded(run, unless)}
                variables[node] |= {f"{step.name}_{kind}": {"__ansible_unsafe": text} for kind, text in texts.items()}
            forced = f"{step.name}_run if {changed} else " * bool(changed)
            task = {"shell": {"cmd": f"{{{{ {forced}{step.name}_guarded }}}}"}}
            return task | ({"changed_when": f"'changed' in {step.name}.stdout"} if each.unless else {"when": changed})


def _ownership(entry):
    return {"mode": f"{entry.mode:04o}", "owner": entry.owner, "group": entry.group}


def _folders(steps):
    """`copy` makes none. One call for all is the quickest way."""
    paths = {str(Path(step.resource.name).parent) for step in steps if isinstance(step.resource, File | Link)}
    return {"command": {"argv": ["mkdir", "-p", *sorted(paths)]}, "changed_when": False}


def run(pools, uids, folder, ssh_config, *, sudo=False, naked=False):
    variables = {node: {} for nodes, _ in pools.values() for node in nodes}
    plays = [{"hosts": "all", "strategy": "linear", "tasks": [{"raw": _PYTHON}]}] if naked else []
    for pool, (_, steps) in pools.items():
        tasks = [_task(step, uids, variables) | {"register": step.name} for step in steps]
        tasks.insert(1, _folders(steps))
        plays.append({"hosts": pool, "become": sudo, "tasks": tasks})
    groups = {pool: {"hosts": {node: variables[node] for node in nodes}} for pool, (nodes, _) in pools.items()}
    (folder / "hosts.json").write_text(json.dumps(groups))
    (folder / "playbook.json").write_text(json.dumps(plays, indent=1))
    plugins = Path(find_spec("ansible_mitogen").origin).parent / "plugins/strategy"
    (folder / "ansible.cfg").write_text(SETTINGS.format(plugins=plugins, forks=len(variables), ssh_config=ssh_config))
    environment = [f"ANSIBLE_CONFIG={folder}/ansible.cfg", f"ANSIBLE_HOME={folder}/ansible", "LC_ALL=C.UTF-8"]
    command = [BIN / "ansible-playbook", "-i", folder / "hosts.json", folder / "playbook.json"]
    return timed("env", *environment, *command, expect="PLAY RECAP")
