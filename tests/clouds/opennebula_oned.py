"""A stand-in for oned's state and rules, as of OpenNebula 7.0 with its stock oned.conf. Nothing boots.

A method `vm_info` serves the call `one.vm.info`. Its caller is an ordinary user.
"""

import re
import time
from collections import Counter, defaultdict
from copy import deepcopy
from ipaddress import IPv4Address
from xml.etree.ElementTree import fromstring

from pyone import IMAGE_STATES, IMAGE_TYPES, LCM_STATE, VM_STATE

ADMIN, USER, STRANGER = 0, 5, 6
AUTHORIZATION, NO_EXISTS, ACTION, INTERNAL, ALLOCATE = 0x200, 0x400, 0x800, 0x2000, 0x4000
TAGS = {"vm": "VM", "image": "IMAGE", "vn": "VNET", "secgroup": "SECURITY_GROUP", "document": "DOCUMENT"}
READY, LOCK_CREATE, LOCK_DELETE = 1, 2, 3
RESTRICTED = {
    "vm": "CONTEXT/FILES NIC/MAC NIC/VLAN_ID NIC/BRIDGE NIC/FILTER NIC/EXTERNAL DISK/ORIGINAL_SIZE RAW/DATA "
    "DEPLOY_ID PCI EMULATOR USER_PRIORITY TOPOLOGY/PIN_POLICY",
    "image": "SOURCE",
    "vn": "VN_MAD PHYDEV VLAN_ID BRIDGE FILTER FILTER_IP_SPOOFING FILTER_MAC_SPOOFING CLUSTER_IDS EXTERNAL",
}
UNDERSTOOD = ("CPU", "VCPU", "MEMORY", "DISK", "NIC", "CONTEXT", "OS", "CPU_MODEL")  # the rest is the user's


class Refusal(Exception):
    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


def many(value):
    return value if isinstance(value, list) else [value] if value else []


def parsed(text):
    """Empty values are dropped."""
    found = defaultdict(list)
    for node in fromstring(text):
        if value := {child.tag: child.text for child in node if child.text} or node.text:
            found[node.tag].append(value)
    return {key: values if values[1:] else values[0] for key, values in found.items()}


def xml(tag, value):
    """Texts go into CDATA unescaped. Keys in lower case are not shown."""
    if isinstance(value, list):
        return "".join(xml(tag, each) for each in value)
    if isinstance(value, dict):
        return f"<{tag}>{''.join(xml(key, each) for key, each in value.items() if key.isupper())}</{tag}>"
    return f"<{tag}>{int(value) if isinstance(value, int) else f'<![CDATA[{value}]]>' if value else ''}</{tag}>"


def ids(text):
    return {int(word) for word in str(text or "").split(",") if word}


class Oned:
    def __init__(self):
        self.things, self._last, self._due = defaultdict(dict), Counter(), []
        self.lag = 0.01  # of each driver
        self.has_hosts, self.newest_first, self.saves_persistent, self.shares_new = True, False, False, False
        self.failing = set()  # of PROLOG, BOOT, EPILOG, mkfs, resize, saveas
        self.limits = {"user": {}, "default": {}, "group": {}}  # by kind, id and metric
        self.add("secgroup", "default", ADMIN, TEMPLATE={"RULE": [{"PROTOCOL": "ALL", "RULE_TYPE": "INBOUND"}]})

    def add(self, kind, name, uid=USER, **fields):
        if re.search(r"""[&|:\\";/'#{}()$<>]""", name) or len(name) > 128:
            raise Refusal(ALLOCATE, "Invalid NAME")
        twins = [each for each in self.things[kind].values() if (each["NAME"], each["UID"]) == (name, uid)]
        if twins and kind not in ("vm", "document"):
            raise Refusal(ALLOCATE, f"NAME is already taken by {TAGS[kind]} {twins[0]['ID']}.")
        key, self._last[kind] = self._last[kind], self._last[kind] + 1
        base = {"ID": key, "UID": uid, "UNAME": {ADMIN: "oneadmin", USER: "ada"}.get(uid, "eve"), "NAME": name}
        self.things[kind][key] = base | {"shared": uid != USER or self.shares_new} | fields
        return self.things[kind][key]

    def network(self, name, *spans, driver="fw", uid=ADMIN, parent="", **attributes):
        spans = [{"AR_ID": str(at), "TYPE": "IP4", **span, "leases": {}} for at, span in enumerate(spans)]
        groups = ",".join(map(str, sorted(ids(attributes.get("SECURITY_GROUPS")) | {0})))
        attributes |= {"VN_MAD": driver, "SECURITY_GROUPS": groups}
        fields = {"STATE": READY, "PARENT_NETWORK_ID": parent, "VN_MAD": driver, "TEMPLATE": attributes}
        return self.add("vn", name, uid, **fields, AR_POOL={"AR": spans})

    def image(self, name, uid=ADMIN, kind="OS", size=2048, state="READY", persistent=False, **attributes):
        fields = {"TYPE": IMAGE_TYPES[kind], "PERSISTENT": int(persistent), "SIZE": size, "STATE": IMAGE_STATES[state]}
        source = "" if state == "LOCKED" else "/datastores/1/file"
        return self.add("image", name, uid, **fields, SOURCE=source, VMS={"ID": []}, TEMPLATE=attributes)

    def own(self, kind):
        return [each for each in self.things[kind].values() if each["UID"] == USER and each.get("is") != "DONE"]

    def leftovers(self):
        return [(kind, each["NAME"]) for kind in TAGS for each in self.own(kind)]

    def later(self, step):
        self._due.append((time.monotonic() + self.lag, step))

    def tick(self):
        while ripe := [entry for entry in self._due if entry[0] <= time.monotonic()]:
            self._due.remove(ripe[0])
            ripe[0][1]()

    def _get(self, kind, key, right="USE"):
        if not (thing := self.things[kind].get(key)):
            raise Refusal(NO_EXISTS, f"Error getting {kind} [{key}].")
        if thing["UID"] != USER and not (thing["shared"] and right == "USE"):
            raise Refusal(AUTHORIZATION, f"User [{USER}] : Not authorized to perform {right} {TAGS[kind]} [{key}].")
        return thing

    def _allowed(self, kind, text):
        attributes = parsed(text)
        for path in RESTRICTED.get(kind, "").split():
            outer, _, inner = path.partition("/")
            if any(not inner or inner in each for each in many(attributes.get(outer))):
                raise Refusal(AUTHORIZATION, f"User [{USER}] : Template includes a restricted attribute {path}.")
        return attributes

    def _shown(self, kind, thing, *, whole=True):
        if kind == "vn":
            thing = deepcopy(thing)
            thing["USED_LEASES"] = sum(len(span["leases"]) for span in thing["AR_POOL"]["AR"])
            for span in thing["AR_POOL"]["AR"] if whole else ():
                span["USED_LEASES"] = len(span["leases"])
        return xml(TAGS[kind], thing)

    def _pool(self, kind, whose, start, end, fits=lambda _: True):
        found = [each for each in self.things[kind].values() if each["UID"] == USER or (whose == -2 and each["shared"])]
        found = list(filter(fits, found))[:: -1 if self.newest_first else 1]
        if end < -1:
            found = found[start : start - end]
        else:
            found = [each for each in found if start == -1 or (each["ID"] >= start and (end < 0 or each["ID"] <= end))]
        rows = "".join(self._shown(kind, each, whole=False) for each in found)
        return f"<{TAGS[kind]}_POOL>{rows}</{TAGS[kind]}_POOL>"

    def _update(self, kind, key, text, merges):
        thing, part = self._get(kind, key, "MANAGE"), "USER_TEMPLATE" if kind == "vm" else "TEMPLATE"
        thing[part] = (thing[part] if merges else {}) | self._allowed(kind, text)
        return key

    def call(self, method, *arguments):
        self.tick()
        subject, verb = method.split(".")[1:]
        if special := getattr(self, f"{subject}_{verb}", None):
            return special(*arguments)
        if subject.endswith("pool"):
            return self._pool(subject.removesuffix("pool"), *arguments)
        if verb == "info":
            return self._shown(subject, self._get(subject, arguments[0]))
        assert verb == "update", f"the stand-in lacks {method}"
        return self._update(subject, *arguments)

    # Quotas

    def _used(self):
        used = Counter()
        for vm in self.own("vm"):
            used.update(self._needs(vm["TEMPLATE"]))
        for network in self.own("vn"):
            used["NETWORK", network["PARENT_NETWORK_ID"], "LEASES"] += 1
        used["DATASTORE", 1, "SIZE"] = sum(image["SIZE"] for image in self.own("image"))
        return used

    def _needs(self, attributes):
        disks = sum(int(disk.get("SIZE", 0)) for disk in many(attributes["DISK"]) if "PERSISTENT" not in disk)
        needs = {"VMS": 1, "CPU": float(attributes["CPU"]), "MEMORY": int(attributes["MEMORY"])}
        return {("VM", "", metric): count for metric, count in (needs | {"SYSTEM_DISK_SIZE": disks}).items()}

    def _charge(self, needs):
        for limits in (self.limits["default"] | self.limits["user"], self.limits["group"]):
            for key, count in needs.items():
                if limits.get(key, -2) >= 0 and self._used()[key] + count > limits[key]:
                    text = f"User [{USER}] : limit of {limits[key]} reached for {key[2]} quota in {key[0]}."
                    raise Refusal(AUTHORIZATION, text)

    def _quotas(self, limits, used):
        entries = defaultdict(dict)
        for kind, key, metric in {*limits, *used}:
            values = {metric: str(limits.get((kind, key, metric), -1)), f"{metric}_USED": f"{used[kind, key, metric]}"}
            entries[kind, key] |= values | ({} if key == "" else {"ID": str(key)})
        kinds = ("DATASTORE", "NETWORK", "VM")
        return {f"{kind}_QUOTA": {kind: [each for at, each in entries.items() if at[0] == kind]} for kind in kinds}

    def user_info(self, _):
        quotas, defaults = self._quotas(self.limits["user"], self._used()), self.limits["default"]
        return xml(
            "USER", {"ID": USER, "NAME": "ada", **quotas, "DEFAULT_USER_QUOTAS": self._quotas(defaults, Counter())}
        )

    def group_info(self, _):
        return xml("GROUP", {"ID": 1, "NAME": "users", **self._quotas(self.limits["group"], self._used())})

    def datastorepool_info(self):
        stores = [{"ID": key, "NAME": name, "TYPE": kind, "FREE_MB": 512000} for key, name, kind in _DATASTORES]
        return xml("DATASTORE_POOL", {"DATASTORE": stores})

    # Documents

    def document_allocate(self, text, kind):
        attributes = parsed(text)
        return self.add("document", attributes.pop("NAME"), TYPE=kind, TEMPLATE=attributes)["ID"]

    def documentpool_info(self, whose, start, end, kind):
        return self._pool("document", whose, start, end, lambda each: each["TYPE"] == kind)

    def document_delete(self, key):
        return self.things["document"].pop(self._get("document", key, "MANAGE")["ID"])["ID"]

    # Networks

    def _lease(self, network, holder, only=None):
        for span in network["AR_POOL"]["AR"]:
            free = [at for at in range(int(span["SIZE"])) if at not in span["leases"]]
            if free and only in (None, span["AR_ID"]):
                span["leases"][free[0]] = holder
                return span, str(IPv4Address(span["IP"]) + free[0]) if "IP" in span else ""
        return None, ""

    def _free_leases(self, holder):
        for span in (span for network in self.things["vn"].values() for span in network["AR_POOL"]["AR"]):
            span["leases"] = {at: other for at, other in span["leases"].items() if other != holder}

    def vn_reserve(self, key, text):
        parent, request = self._get("vn", key), parsed(text)
        assert request["SIZE"] == "1", "the stand-in reserves single addresses"
        if parent["PARENT_NETWORK_ID"] != "":
            raise Refusal(ACTION, "Cannot reserve addresses from a reserved VNET")
        self._charge({("NETWORK", key, "LEASES"): 1})
        made = self.network(request["NAME"], driver=parent["VN_MAD"], uid=USER, parent=key, **parent["TEMPLATE"])
        span, address = self._lease(parent, ("vn", made["ID"]), request.get("AR_ID"))
        if not span:
            del self.things["vn"][made["ID"]]
            raise Refusal(ACTION, "Not enough free addresses in an address range")
        mac = "02:00:" + IPv4Address(address or 1).packed.hex(":")
        made["AR_POOL"]["AR"] = [span | {"AR_ID": "0", "IP": address, "MAC": mac, "SIZE": "1", "leases": {}}]
        made["STATE"] = LOCK_CREATE
        self.later(lambda: made.update(STATE=READY))
        return made["ID"]

    def vn_update_ar(self, key, text):
        new = parsed(text)["AR"]
        [span] = [span for span in self._get("vn", key, "MANAGE")["AR_POOL"]["AR"] if span["AR_ID"] == new["AR_ID"]]
        kept = {name: span[name] for name in ("TYPE", "IP", "MAC", "SIZE", "leases")}
        span.clear()
        span.update(new | kept)
        return key

    def vn_delete(self, key):
        network = self._get("vn", key, "MANAGE")
        if any(span["leases"] for span in network["AR_POOL"]["AR"]):
            raise Refusal(ACTION, "Can not remove a virtual network with leases in use")
        if network["STATE"] in (LOCK_CREATE, LOCK_DELETE):
            raise Refusal(ACTION, "Can not remove a Virtual Network, wrong state")
        network.update(STATE=LOCK_DELETE, AR_POOL={"AR": []})
        self.later(lambda: self._free_leases(("vn", self.things["vn"].pop(key)["ID"])))
        return key

    def _with_valid_rules(self, text):
        for rule in many((attributes := parsed(text)).get("RULE")):
            is_valid = rule["PROTOCOL"] in ("TCP", "UDP") or (rule["PROTOCOL"] == "ALL" and "RANGE" not in rule)
            if not is_valid or ("IP" in rule and not 0 < int(rule.get("SIZE", 0)) < 2**32):
                raise Refusal(ALLOCATE, f"Wrong rule {rule}")
        return attributes

    def secgroup_allocate(self, text):
        attributes = self._with_valid_rules(text)
        return self.add("secgroup", attributes.pop("NAME"), ERROR_VMS={"ID": []}, TEMPLATE=attributes)["ID"]

    def _members(self, key):
        return [vm for vm in self.own("vm") if any(key in ids(nic["SECURITY_GROUPS"]) for nic in vm["TEMPLATE"]["NIC"])]

    def _rules_for(self, vm):
        groups = {key for nic in vm["TEMPLATE"]["NIC"] for key in ids(nic["SECURITY_GROUPS"])}
        vm["rules"] = {key: many(self.things["secgroup"][key]["TEMPLATE"].get("RULE")) for key in groups}

    def secgroup_update(self, key, text, merges):
        self._with_valid_rules(text)
        return self.secgroup_commit(self._update("secgroup", key, text, merges), False)

    def secgroup_commit(self, key, _):
        failed = self._get("secgroup", key, "MANAGE")["ERROR_VMS"]["ID"] = []
        for vm in self._members(key):
            failed.append(vm["ID"]) if vm["is"].startswith(("BOOT", "UNKNOWN")) else self._rules_for(vm)
        return key

    def secgroup_delete(self, key):
        if self._members(self._get("secgroup", key, "MANAGE")["ID"]):
            raise Refusal(ACTION, "The security group has VMs using it")
        return self.things["secgroup"].pop(key)["ID"]

    def admits(self, vm, source, protocol, port):
        """For each NIC, whether the rules that the machine's host was given let this in."""

        def fits(rule):
            is_from = "IP" not in rule or 0 <= int(IPv4Address(source)) - int(IPv4Address(rule["IP"])) < int(
                rule["SIZE"]
            )
            is_for = rule["PROTOCOL"] in ("ALL", protocol) and rule.get("RANGE", str(port)) == str(port)
            return rule["RULE_TYPE"] == "INBOUND" and is_from and is_for

        groups = [ids(nic["SECURITY_GROUPS"]) for nic in vm["TEMPLATE"]["NIC"]]
        return [any(fits(rule) for key in keys for rule in vm["rules"][key]) for keys in groups]

    # Images

    def _copy(self, image, driver):
        def done():
            if driver in self.failing:
                image["STATE"], image["TEMPLATE"]["ERROR"] = IMAGE_STATES.ERROR, f"{driver}: no space\nleft on device"
            else:
                image.update(SOURCE=f"/datastores/1/{image['ID']}", STATE=IMAGE_STATES.READY)
                self._mark_use(image)

        self.later(done)
        return image["ID"]

    def _mark_use(self, image):
        use = ("USED_PERS" if image["PERSISTENT"] else "USED") if image["VMS"]["ID"] else ""
        image["STATE"] = IMAGE_STATES[use or "READY" if image["SOURCE"] else f"LOCKED_{use}".strip("_")]

    def image_allocate(self, text, datastore):
        attributes = self._allowed("image", text)
        if datastore != 1:
            raise Refusal(ALLOCATE, "New images can only be allocated in a files or image datastore.")
        name, kind, size = attributes.pop("NAME"), attributes.pop("TYPE"), int(attributes.pop("SIZE"))
        self._charge({("DATASTORE", 1, "SIZE"): size})
        persistent = attributes.pop("PERSISTENT", "") == "YES"
        return self._copy(self.image(name, USER, kind, size, "LOCKED", persistent, **attributes), "mkfs")

    def image_delete(self, key):
        if users := (image := self._get("image", key, "MANAGE"))["VMS"]["ID"]:
            raise Refusal(ACTION, f"There are {len(users)} VMs using it.")
        image["STATE"] = IMAGE_STATES.DELETE
        self.later(lambda: self.things["image"].pop(key, None))
        return key

    def image_enable(self, key, enable):
        assert enable
        self._mark_use(self._get("image", key, "MANAGE"))
        return key

    def image_persistent(self, key, persistent):
        if (image := self._get("image", key, "MANAGE"))["STATE"] != IMAGE_STATES.READY:
            raise Refusal(INTERNAL, "Image cannot be in this state.")
        image["PERSISTENT"] = int(persistent)
        return key

    def image_chmod(self, key, *bits):
        assert len(bits) == 9
        self._get("image", key, "MANAGE")["shared"] = bits[3:] != (0,) * 6
        return key

    # Machines

    def put(self, vm, state, error=None):
        is_active = state not in VM_STATE.__members__
        vm["is"], vm["STATE"] = state, VM_STATE["ACTIVE" if is_active else state]
        vm["LCM_STATE"] = LCM_STATE[state] if is_active else 0
        if error:
            vm["USER_TEMPLATE"]["ERROR"] = error

    def _go(self, vm, state, *rest):
        """Through these states, one for each lag, unless something else moves it."""
        if state == "DONE":
            return self.take_away(vm)
        self.put(vm, state)
        if state in self.failing:
            return self.put(vm, f"{state}_FAILURE", f"Error in {state}: the driver\nfailed")
        return rest and self.later(lambda: vm["is"] == state and self._go(vm, *rest))

    def take_away(self, vm):
        """At once, as `onevm recover --delete` does."""
        for disk in vm["TEMPLATE"]["DISK"]:
            (image := self.things["image"][int(disk["IMAGE_ID"])])["VMS"]["ID"].remove(vm["ID"])
            self._mark_use(image)
            if image["PERSISTENT"]:
                image["SIZE"] = int(disk["SIZE"])
                if vm["STATE"] == VM_STATE.ACTIVE and vm["is"] != "EPILOG":
                    image["STATE"] = IMAGE_STATES.ERROR
        self._free_leases(("vm", vm["ID"]))
        self.put(vm, "DONE")

    def _schedule(self, vm):
        if vm["is"] not in ("PENDING", "CLONING"):
            return
        if not all(self.things["image"][int(disk["IMAGE_ID"])]["SOURCE"] for disk in vm["TEMPLATE"]["DISK"]):
            self.put(vm, "CLONING")
        elif self.has_hosts:
            vm["HISTORY_RECORDS"] = {"HISTORY": {"HOSTNAME": "kvm-1"}}
            self._go(vm, "PROLOG", "BOOT", "RUNNING")
        else:
            vm["USER_TEMPLATE"]["SCHED_MESSAGE"] = "Cannot dispatch VM: No host with enough capacity"
        self.later(lambda: self._schedule(vm))

    def vm_allocate(self, text, _on_hold):
        attributes = self._allowed("vm", text)
        disks, nics = attributes["DISK"], attributes["NIC"] = many(attributes["DISK"]), many(attributes["NIC"])
        if any("$" in value for value in attributes["CONTEXT"].values()):
            raise Refusal(ALLOCATE, "Error parsing CONTEXT: the stand-in expands no variables")
        self._charge(self._needs(attributes))
        images = [self._get("image", int(disk["IMAGE_ID"])) for disk in disks]
        networks = [self._get("vn", int(nic["NETWORK_ID"])) for nic in nics]
        for image in images:
            if (state := image["STATE"].name) not in ("READY", "USED", "LOCKED", "LOCKED_USED"):
                raise Refusal(ALLOCATE, f"Cannot acquire image {image['ID']}, it is in state: {state}")
        for network in networks:
            if all(len(span["leases"]) == int(span["SIZE"]) for span in network["AR_POOL"]["AR"]):
                raise Refusal(ALLOCATE, f"Cannot get IP/MAC lease from virtual network {network['ID']}.")
        known = {key: attributes.pop(key) for key in UNDERSTOOD if key in attributes}
        vm = self.add("vm", attributes.pop("NAME"), TEMPLATE=known, USER_TEMPLATE=attributes, HISTORY_RECORDS={})
        for at, (disk, image) in enumerate(zip(disks, images, strict=True)):
            disk |= {"DISK_ID": str(at), "SIZE": disk.get("SIZE", str(image["SIZE"]))}
            disk |= {"PERSISTENT": "YES"} if image["PERSISTENT"] else {}
            image["VMS"]["ID"].append(vm["ID"])
            self._mark_use(image)
        for nic, network in zip(nics, networks, strict=True):
            span, nic["IP"] = self._lease(network, ("vm", vm["ID"]))
            groups = set().union(*(ids(each.get("SECURITY_GROUPS")) for each in (nic, network["TEMPLATE"], span)))
            nic |= {"MAC": span["MAC"], "SECURITY_GROUPS": ",".join(map(str, sorted(groups)))}
        self._rules_for(vm)
        self.put(vm, "PENDING")
        self.later(lambda: self._schedule(vm))
        return vm["ID"]

    def vmpool_infoextended(self, whose, start, end, state):
        assert state == -1
        return self._pool("vm", whose, start, end, lambda vm: vm["is"] != "DONE")

    def vm_action(self, action, key):
        state = (vm := self._get("vm", key, "MANAGE"))["is"]
        if action == "terminate-hard" and (state in ("PENDING", "CLONING") or state.endswith("FAILURE")):
            self.take_away(vm)
        elif (action, state) in _ACTIONS:
            self.later(lambda: vm["is"] == state and self._go(vm, *_ACTIONS[action, state]))
        elif action == "terminate-hard":
            raise Refusal(ACTION, f"Could not terminate VM {key}, wrong state {state}.")
        else:
            raise Refusal(ACTION, f"This action is not available for state {state}")
        return key

    def vm_diskresize(self, key, number, size):
        state, disk = (vm := self._get("vm", key, "MANAGE"))["is"], vm["TEMPLATE"]["DISK"][number]
        assert isinstance(size, str)
        if int(size) <= int(before := disk["SIZE"]):
            raise Refusal(ACTION, "New disk size has to be greater than current one")
        if state not in ("RUNNING", "POWEROFF"):
            raise Refusal(ACTION, f"Could not resize disk for VM {key}, wrong state {state}.")
        disk["SIZE"] = size
        self._go(vm, "DISK_RESIZE" if state == "RUNNING" else "DISK_RESIZE_POWEROFF", state)
        if "resize" in self.failing:
            vm["USER_TEMPLATE"]["ERROR"] = "RESIZEDISK: no space left"
            self._due.insert(0, (self._due[-1][0], lambda: disk.update(SIZE=before)))
        return number

    def vm_disksaveas(self, key, number, name, kind, _snapshot):
        if (state := (vm := self._get("vm", key, "MANAGE"))["is"]) not in ("RUNNING", "POWEROFF"):
            raise Refusal(INTERNAL, "VM has to be RUNNING, POWEROFF or SUSPENDED to save disks.")
        self._charge({("DATASTORE", 1, "SIZE"): (size := int(vm["TEMPLATE"]["DISK"][number]["SIZE"]))})
        image = self.image(name, USER, kind, size, "LOCKED", self.saves_persistent, SAVED_VM_ID=str(key))
        self._go(vm, "HOTPLUG_SAVEAS" if state == "RUNNING" else "HOTPLUG_SAVEAS_POWEROFF", state)
        return self._copy(image, "saveas")


_DATASTORES = ((0, "system", 1), (1, "default", 0), (2, "files", 2))
_ACTIONS = {
    ("terminate-hard", "RUNNING"): ("SHUTDOWN", "EPILOG", "DONE"),
    ("terminate-hard", "UNKNOWN"): ("SHUTDOWN", "UNKNOWN"),  # its host cannot be reached
    ("terminate-hard", "POWEROFF"): ("EPILOG", "DONE"),
    ("poweroff", "RUNNING"): ("SHUTDOWN_POWEROFF", "POWEROFF"),
    ("resume", "POWEROFF"): ("BOOT_POWEROFF", "RUNNING"),
}
