"""The work as a deploy of pyinfra's own operations."""

from batchyard.model.resources import Command, Directory, File, Group, Link, Service, User
from peers.work import guarded
from timing import BIN, timed

HEAD = """from pyinfra import host
from pyinfra.operations import apt, files, server, systemd
from pyinfra.operations.util import any_changed
"""


def _ownership(entry):
    return f"mode='{entry.mode:o}', user={entry.owner!r}, group={entry.group!r}"


def _calls(step, uids):
    changed = f"_if=any_changed({', '.join(step.after)})"
    match each := step.resource:
        case list():
            yield f"apt.packages(packages={each}, no_recommends=True)"
        case Group():
            yield f"server.group({each.name!r}, gid={each.gid})"
        case User():
            options = f"uid={uids[each.name]}, group={each.group or None!r}, shell={each.shell!r}, ensure_home=False"
            yield f"server.user({each.name!r}, {options})"
        case File():
            source = f"{step.source!r}.format(host=host.name)"
            yield f"files.put({source}, {each.name!r}, {_ownership(each)}, create_remote_dir=False)"
        case Directory():
            yield f"files.directory({each.name!r}, {_ownership(each)})"
        case Link():
            yield f"files.link({each.name!r}, target={each.target!r}, create_remote_dir=False)"
        case Service():
            if step.after:
                yield f"systemd.service({each.name!r}, restarted=True, {changed})"
            yield f"systemd.service({each.name!r}, enabled=True)"
        case Command():
            if step.after:
                yield f"server.shell({ {node: run for node, (run, _) in step.shell.items()} }[host.name], {changed})"
            if each.unless:
                yield f"server.shell({ {node: guarded(*shell) for node, shell in step.shell.items()} }[host.name])"


def run(pools, uids, folder, ssh_config, sockets=None, *, sudo=False):
    """`sockets` is the lab's control socket and each node's address: paramiko cannot follow ProxyUseFdpass."""
    rows, hosts = [HEAD], ["from batchyard.providers.lab.dial import dial"] * bool(sockets)
    for pool, (nodes, steps) in pools.items():
        rows.append(f"if {pool!r} in host.groups:")
        rows += [f"    {step.name} = {call}" for step in steps for call in _calls(step, uids)]
        hosts.append(f"{pool} = []")
        for node in nodes:
            way = f"'sock': dial({sockets[0]!r}, {sockets[1][node]!r}, 22, 10)" if sockets else ""
            data = f"'ssh_config_file': {str(ssh_config)!r}, 'ssh_paramiko_connect_kwargs': {{{way}}}, '_sudo': {sudo}"
            hosts.append(f"{pool}.append(({node!r}, {{{data}}}))")
    (folder / "hosts.py").write_text("\n".join(hosts))
    (folder / "deploy.py").write_text("\n".join(rows))
    count = sum(len(nodes) for nodes, _ in pools.values())
    return timed(
        BIN / "pyinfra", folder / "hosts.py", folder / "deploy.py", "-y", "--parallel", count, expect="Results"
    )
