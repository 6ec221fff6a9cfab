"""The examples in the docs, as they stand there."""

import sys

from yard import examples


def test_own_recipe_role_template_deploy_and_script(yard):
    for path, text in (examples("extending.md") | examples("library.md")).items():
        yard.write(path, text)
    assert "Make room for data sets" in yard.deploy("--dry").all
    yard.deploy("-y")
    worker = yard.host("worker-1")
    assert worker.file("/etc/cron.d/scratch").contains("root@head-1")
    assert worker.file("/etc/cron.d/scratch").contains("-mtime +3 ")
    assert worker.service("cron").is_running
    assert worker.file("/etc/resolv.conf").contains("search physics.example.org")
    assert worker.file("/etc/motd").contains("This is worker-1.")
    assert worker.file("/opt/datasets").is_directory
    assert not yard.host("head-1").file("/opt/datasets").exists
    assert "nothing differed" in yard.deploy("-y").all
    assert "ok    worker-1: anybody can write to /scratch" in yard.batchyard("verify").stdout

    worker.check_output("sed -i '/This is/d' /etc/motd")
    deploy_step = {("worker-1", "run", "operation Banner | Name the node")}
    assert "Banner | Name the node" in yard.deploy("--dry").all
    assert yard.changes() == deploy_step
    assert yard.changes("up") == deploy_step
    assert yard.run(sys.executable, "script.py").stdout == "['worker-1']\n"
