"""Waits for a machine to answer, and explains by its console when it does not."""

import re
from typing import Any

from batchyard.model.errors import BatchyardError, last_lines
from batchyard.providers.protocol import Provider
from batchyard.providers.stored import Tags
from batchyard.ssh import first_contact
from batchyard.ssh.keys import is_lasting
from batchyard.ssh.link import Link, RefusedError, UnreachableError
from batchyard.tasks import polls

_LOOK_EVERY = 3.0


def plain_console(text: str) -> str:
    """Without colours, and without any other sequence that would drive the reader's terminal."""
    text = re.sub(r"\x1b(\[[0-?]*[ -/]*[@-~]|[^\[])", "", text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def has_panicked(console: str) -> bool:
    """A log keeps earlier boots, so only a panic at its end counts."""
    return "Kernel panic" in last_lines(console, 3)


def await_ssh(link: Link, provider: Provider[Any], node: str, seconds: float, *, early_sshd: bool = False) -> None:
    """With `early_sshd`, a wrong key is tried again: cloud-init may not have put ours in place yet."""
    looked, why, at_start = 0.0, "", provider.console(node)
    for waited in polls(seconds, 0.1):
        try:
            link.client(patience=1)
            return
        except RefusedError as error:
            if not early_sshd:
                raise
            why = f"did not take its keys from cloud-init in {seconds:.0f} s ({error})"
        except UnreachableError as error:
            why = f"gave no SSH answer in {seconds:.0f} s ({error.__context__})"
        if waited - looked > _LOOK_EVERY:
            looked = waited
            if provider.state(node) != "running":
                why = "stopped while it was booting"
                break
            if has_panicked(console := provider.console(node)) and console != at_start:
                why = "did not boot"
                break
    end = last_lines(plain_console(provider.console(node)), 10)
    ending = f"Its console ends:\n{end}\nSee all of it: batchyard console {node}" if end else "Its console is empty."
    raise BatchyardError(f"{link.name} {why}. {ending}")


def await_boot(link: Link, provider: Provider[Any], tags: Tags, *, own_system: bool, is_new: bool) -> Tags:
    """Until it can be configured. Gives its tags, with the host key that it has from now on."""
    seconds, is_provisional = provider.site.boot_timeout, not is_lasting(tags.host_key)
    await_ssh(link, provider, tags.node, seconds, early_sshd=own_system and (is_new or is_provisional))
    if own_system and not provider.site.borrows:
        link.run("cloud-init status --wait", seconds=seconds)
    if is_provisional:
        tags = tags.model_copy(update={"host_key": first_contact.lasting_key(link)})
        # sshd takes a moment to come back with the new key.
        again = Link(link.name, tags.address, tags.host_key, provider.gateway, provider.means.login.signer)
        await_ssh(again, provider, tags.node, 30, early_sshd=True)
        provider.retag(tags)
        first_contact.retire_provisional_key(again)
        again.close()
    return tags
