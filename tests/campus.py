"""A site's own servers, as a cluster of one node in the test's lab: a real slapd, KDC and, in a VM, NFS server."""

import base64
import hashlib

from batchyard import certificates

ADDRESS, SUBNET, NAME = "10.9.0.2", "10.9.0.0/24", "servers.campus.test"
BIND_PASSWORD, LDAP_PASSWORD, KERBEROS_PASSWORD = "it's $a #bind; pw", "in-ldap", "in-kerberos"
BASE = "dc=campus,dc=test"
# dana is listed in physics, paul has it as his primary group, and mallory is in neither way.
PEOPLE = {"dana": (20001, 5001), "paul": (20002, 5000), "mallory": (20003, 5001), "first": (10001, 5001)}

_RECIPE = """
from pathlib import Path

from batchyard import Command, Directory, File, Link, Listening, Package, Service, recipe

def own(name):
    return (Path(__file__).parent.parent / "files" / name).read_text()

def daemon(name, command):
    unit = f"[Service]\\nExecStart={command}\\n[Install]\\nWantedBy=multi-user.target\\n"
    return File(f"/etc/systemd/system/{name}.service", unit)

@recipe("campus")
def campus(node, settings):
    yield from map(Package, ["slapd", "ldap-utils", "krb5-kdc", "krb5-admin-server", "nfs-kernel-server"])
    yield from (File(f"/etc/ldap/{name}", own(name)) for name in ("slapd.conf", "people.ldif", "tls.pem", "ca.pem"))
    yield from (Directory("/var/lib/campus"), File("/etc/krb5.conf", own("krb5.conf")))
    yield Link("/etc/systemd/system/slapd.service", "/dev/null", phase="install")
    yield Command("fill", run=own("fill"), unless="test -e /var/lib/campus/filled")
    yield daemon("ldap", "/usr/sbin/slapd -d 0 -f /etc/ldap/slapd.conf -h 'ldap:/// ldaps:///'")
    yield from (Service("ldap"), Service("krb5-kdc"), Listening(636), Listening(88))
    if not node.is_container:
        yield File("/etc/exports", "/export/home 10.0.0.0/8(rw,no_root_squash)\\n/export/data 10.0.0.0/8(rw)\\n")
        yield File("/etc/nfs.conf.d/short.conf", "[nfsd]\\nlease-time=10\\ngrace-time=10\\n")
        yield Service("nfs-server")
"""
_SLAPD = f"""
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
attributetype ( 1.3.6.1.4.1.24552.500.1.1.1.13 NAME 'sshPublicKey' SYNTAX 1.3.6.1.4.1.1466.115.121.1.40 )
moduleload back_mdb
TLSCertificateFile /etc/ldap/tls.pem
TLSCertificateKeyFile /etc/ldap/tls.pem
security tls=1
database mdb
suffix {BASE}
rootdn cn=admin,{BASE}
rootpw admin
directory /var/lib/campus
access to attrs=userPassword by * auth
access to * by users read by * auth
"""
_FILL = f"""
slapadd -f /etc/ldap/slapd.conf -l /etc/ldap/people.ldif
kdb5_util create -s -r CAMPUS.TEST -P master
kadmin.local -q 'addprinc -pw {KERBEROS_PASSWORD} dana'
mkdir -p /export/home /export/data
echo events >/export/data/run1
install -dm700 -o 20001 -g 5001 /export/home/dana
install -dm700 -o 20002 -g 5000 /export/home/paul
install -dm700 -o 4711 -g 4711 /export/home/bob
touch /var/lib/campus/filled
"""


def _hashed(password):
    return "{SHA}" + base64.b64encode(hashlib.sha1(password.encode()).digest()).decode()


def person(name, uid, gid, key="none"):
    return f"""dn: uid={name},{BASE}
objectClass: account
objectClass: posixAccount
objectClass: extensibleObject
cn: {name}
uid: {name}
uidNumber: {uid}
gidNumber: {gid}
homeDirectory: /home/{name}
userPassword: {_hashed(LDAP_PASSWORD)}
sshPublicKey: {key}
"""


class Campus:
    def __init__(self, yard, provider):
        self.yard, self._provider = yard.beside("campus"), provider
        self.key, self.public_key = yard.key("people")
        own = self.yard
        entries = [
            f"dn: {BASE}\nobjectClass: domain\ndc: campus\n",
            f"dn: cn=reader,{BASE}\nobjectClass: person\ncn: reader\nsn: r\nuserPassword: {_hashed(BIND_PASSWORD)}\n",
            f"dn: cn=physics,{BASE}\nobjectClass: posixGroup\ncn: physics\ngidNumber: 5000\nmemberUid: dana\n",
            f"dn: cn=arts,{BASE}\nobjectClass: posixGroup\ncn: arts\ngidNumber: 5001\n",
            *(person(name, uid, gid, self.public_key) for name, (uid, gid) in PEOPLE.items()),
        ]
        files = {
            "slapd.conf": _SLAPD,
            "people.ldif": "\n".join(entries),
            "fill": _FILL,
            "krb5.conf": "[libdefaults]\ndefault_realm = CAMPUS.TEST\n[realms]\nCAMPUS.TEST = {\nkdc = localhost\n}\n",
            "tls.pem": certificates.host_key("campus", [NAME]) + certificates.host_certificate("campus", [NAME]),
            "ca.pem": certificates.authority("campus"),
        }
        for name, text in files.items():
            own.write(f"files/{name}", text)
        own.write("recipes/campus.py", _RECIPE)
        own.write("roles/campus.yaml", "recipes: [campus]")
        self.site(own, "campus", SUBNET)
        own.declare(
            'Pool("servers", roles=["campus"])', site="campus", name="campus", firewall={"trusted": "10.0.0.0/8"}
        )
        yard.write("private/ca.pem", files["ca.pem"].replace("\n", "\r\n"))
        yard.environment["BIND_PASSWORD"] = BIND_PASSWORD

    def site(self, yard, name, subnet, more=""):
        yard.write(
            f"inventories/sites/{name}.yaml",
            f"provider: {self._provider}\nsubnet: {subnet}\nroutes:\n  10.0.0.0/8:\n{more}",
        )

    def on(self, command, **options):
        return self.yard.on("servers-1", command, **options)

    def add(self, ldif):
        modify = f"LDAPTLS_REQCERT=never ldapmodify -a -H ldaps://localhost -x -D cn=admin,{BASE} -w admin"
        self.on(modify, stdin=ldif)

    def attributes(self, **sssd):
        return {
            "names": {"hosts": {NAME: ADDRESS}},
            "sssd": {
                "servers": [f"ldaps://{NAME}"],
                "base": BASE,
                "allowed_groups": ["physics"],
                "authority": "private/ca.pem",
                "bind_dn": f"cn=reader,{BASE}",
                "bind_password": {"env": "BIND_PASSWORD"},
                **sssd,
            },
        }
