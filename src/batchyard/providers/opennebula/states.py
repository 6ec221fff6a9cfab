"""What a virtual machine's state means to us."""

import re
from typing import Literal
from xml.etree.ElementTree import Element

from pyone import LCM_STATE, VM_STATE

from batchyard.providers.opennebula.templates import number

WAITING = ("PENDING", "HOLD")
_NEVER_RAN = ("CLONING_FAILURE", "PROLOG_FAILURE", "BOOT_FAILURE")
_LCM_NAMES = {70: "BACKUP_POWEROFF", 71: "RESTORE"} | {int(state): state.name for state in LCM_STATE}


def state_of(vm: Element) -> str:
    if (state := number(vm, "STATE")) == VM_STATE.ACTIVE:
        return str(_LCM_NAMES.get(number(vm, "LCM_STATE"), "ACTIVE"))
    return str(VM_STATE(state).name)


def has_failed(state: str) -> bool:
    return state.endswith("FAILURE")


def is_ending(state: str) -> bool:
    return state in ("SHUTDOWN", "EPILOG", "CLEANUP_DELETE")


def meaning(state: str) -> Literal["running", "stopped", "changing"]:
    """UNKNOWN is a machine whose host does not answer. It may still run jobs."""
    if has_failed(state):
        return "stopped"
    if re.match("SHUTDOWN|EPILOG|SAVE_(STOP|SUSPEND)|CLEANUP|UNKNOWN", state):
        return "changing"
    is_off = not state.startswith("BOOT") and re.search("(POWEROFF|STOPPED|SUSPEND(ED)?|UNDEPLOYED|RESTORE)$", state)
    return "stopped" if is_off else "running"


def strands_data(vm: Element) -> bool:
    """Whether oned would end it without copying its persistent disks back from where it ran."""
    state, has_run = state_of(vm), vm.find("HISTORY_RECORDS/HISTORY") is not None
    skips_the_copy = (has_failed(state) and state not in _NEVER_RAN) or (state in WAITING and has_run)
    return skips_the_copy and vm.find("TEMPLATE/DISK[PERSISTENT='YES']") is not None
