"""Counts the reads that one ROOT job makes over xrootd, under each of the site's defaults."""

from batchyard.api import LiveCluster, down, up  # isort: skip

import os
import shlex
import shutil
import tempfile

from batchyard import Cluster, Pool, folders

VARIANTS = [{"tree_cache": 0}, {"prefill": False}, {}, {"tree_cache": 4}, {"prefetch": True}]
URL = "root://head-1//data/user/alice/events.root"
WRITE = """
TFile file("events.root", "RECREATE"); TTree tree("events", ""); float x[40];
for (int n = 0; n < 40; n++) tree.Branch(Form("x%d", n), &x[n]);
for (int e = 0; e < 1000000; e++) { for (auto &value : x) value = gRandom->Rndm(); tree.Fill(); }
tree.Write(); file.Close(); exit(0)"""
# Ten of the forty branches, each read by itself, as an analysis does that has set no cache of its own.
READ = f"""
auto file = TFile::Open("{URL}"); auto tree = file->Get<TTree>("events");
float x; double sum = 0; std::vector<TBranch *> used;
for (int n = 0; n < 10; n++) {{ used.push_back(tree->GetBranch(Form("x%d", n))); used[n]->SetAddress(&x); }}
for (int e = 0; e < tree->GetEntries(); e++) {{
    tree->LoadTree(e);
    for (auto branch : used) {{ branch->GetEntry(e); sum += x; }}
}}
printf("%6d reads %6.1f MB, sum %.1f", file->GetReadCalls(), file->GetBytesRead() / 1e6, sum);
file->Close(); exit(0)"""


def site(root):
    pools = [
        Pool("head", roles=["users", "root", "xrootd_redirector"]),
        Pool("storage", roles=["xrootd_server"], volumes={"xrootd": "2G"}),
    ]
    return LiveCluster(
        Cluster("reads", site="containers", pools=pools, attributes={"users": {"alice": {}}, "root": root})
    )


def as_user(live, macro, then=":"):
    command = f"root -l -b -q -e {shlex.quote(macro.replace(chr(10), ' '))} && {then}"
    return live.link("head-1").script(f"runuser --login alice -c {shlex.quote(command)}", "run ROOT").strip()


def main():
    home = tempfile.mkdtemp(prefix="bench-", dir=folders.private(folders.cache()))
    os.environ |= {"BATCHYARD_CACHE": str(folders.cache()), "BATCHYARD_HOME": home}
    try:
        for root in VARIANTS:
            with site(root) as live:
                assert not (failures := up(live).failures), failures
                if root is VARIANTS[0]:
                    as_user(live, WRITE, f"xrdcp -s -p events.root {URL}")
                print(f"{root or 'the defaults'!s:<22}{as_user(live, READ)}", flush=True)
    finally:
        with site({}) as live:
            down(live, confirm=lambda _: None, delete_data=True)
        shutil.rmtree(home)


if __name__ == "__main__":
    main()
