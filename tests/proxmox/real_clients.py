"""Drives the stand-in with proxmoxer and prometheus-pve-exporter, in each version and with each kind of login."""

import hashlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from proxmoxer import AuthenticationError, ProxmoxAPI, ResourceException
from proxmoxer.tools import Tasks

Login = dict[str, str]


@contextmanager
def running(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def stand_in(program: str, version: str) -> Iterator[tuple[str, dict[str, Login]]]:
    """Yields its host and port, and each way to log in."""
    with (
        tempfile.TemporaryDirectory() as storage,
        running([program, storage, "--listen", "127.0.0.1:0", "--version", version], stdout=subprocess.PIPE) as process,
    ):
        assert process.stdout
        url, token, password, _ = (process.stdout.readline().strip().partition(": ")[2] for _ in range(4))
        user, name, secret = token.replace("!", "=").split("=")
        yield (
            url.removeprefix("https://"),
            {
                "token": {"user": user, "token_name": name, "token_value": secret},
                "password": {"user": user, "password": password},
            },
        )


@contextmanager
def raises(kind: type[Exception], reason: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert reason in str(error), error
    else:
        raise AssertionError(f"no error said {reason!r}")


def finish(api: Any, task: str, exit_status: str = "OK") -> None:
    status = Tasks.blocking_status(api, task, timeout=30, polling_interval=0.02)
    assert status["exitstatus"].startswith(exit_status), status


def check_reads(api: Any, version: str) -> None:
    node = api.nodes("pve-01")
    assert api.version.get()["release"] == {"8": "8.4", "9": "9.1"}[version]
    assert [(entry["node"], entry["maxmem"]) for entry in api.nodes.get()] == [("pve-01", 64 << 30)]
    assert node.status.get()["memory"]["free"] == 56 << 30
    assert [entry["storage"] for entry in node.storage.get(content="images")] == ["local-lvm"]
    assert {entry["iface"]: entry.get("cidr") for entry in node.network.get(type="any_bridge")}["br0"] == "192.0.2.2/24"
    assert api.pools.get() == [{"poolid": "prod"}]


def upload_iso(api: Any) -> None:
    # Larger than the limit on other bodies.
    image = bytes(range(256)) * 4096
    storage = api.nodes("pve-01").storage("local")

    def upload(**fields: str) -> Any:
        file = io.BytesIO(image)
        file.name = "my installer.iso"
        return storage.upload.post(**fields, filename=file)

    algorithm, checksum = {"checksum-algorithm": "sha256"}, hashlib.sha256(image).hexdigest()
    with raises(ResourceException, "501"):
        upload(**algorithm, checksum=checksum, content="iso")
    finish(api, upload(content="iso", **algorithm, checksum="0" * 64), "checksum mismatch")
    assert storage.content.get(content="iso") == []
    finish(api, upload(content="iso", **algorithm, checksum=checksum))
    listed = [(entry["volid"], entry["size"]) for entry in storage.content.get(content="iso")]
    assert listed == [("local:iso/my_installer.iso", len(image))], listed


def build_vm(api: Any) -> None:
    node = api.nodes("pve-01")
    assert api.cluster.nextid.get() == "100"
    finish(api, node.qemu(9000).clone.post(newid=100, name="web", full=1, pool="prod"))
    vm = node.qemu(100)
    vm.config.put(cores=2, memory=2048, onboot=1, tags="Web;a", net1="model=virtio,firewall=yes,bridge=br0")
    finish(api, vm.config.post(scsi1="local-lvm:4", ide0="local:iso/my_installer.iso,media=cdrom"))
    finish(api, vm.resize.put(disk="scsi0", size="8G"))
    config = vm.config.get()
    assert (config["cores"], config["memory"], config["tags"]) == (2, "2048", "a;web"), config
    assert config["scsi0"].endswith("size=8G") and config["boot"] == "order=scsi0;ide0", config
    assert config["net1"].startswith("virtio=BC:24:11:") and config["net1"].endswith(",bridge=br0,firewall=1"), config
    finish(api, vm.status.start.post())
    assert vm.status.current.get()["status"] == "running"
    assert [entry["vmid"] for entry in api.cluster.resources.get(type="vm") if entry.get("pool") == "prod"] == [100]


def destroy_vm(api: Any) -> None:
    node = api.nodes("pve-01")
    with raises(ResourceException, "VM 100 is running"):
        node.qemu(100).delete()
    finish(api, node.qemu(100).status.shutdown.post())
    finish(api, node.qemu(100).delete(purge=1))
    finish(api, node.storage("local").content("local:iso/my_installer.iso").delete())
    assert [entry["vmid"] for entry in node.qemu.get()] == [9000]
    assert {entry["vmid"] for entry in node.storage("local-lvm").content.get()} == {9000}
    assert node.storage("local").content.get() == []


def scrape(host: str, login: Login) -> str:
    settings = {f"PVE_{name.upper()}": value for name, value in login.items()}
    environment = {**os.environ, **settings, "PVE_VERIFY_SSL": "false", "PYTHONWARNINGS": "ignore"}
    exporter = str(Path(sys.executable).with_name("pve_exporter"))
    # The exporter inherits a socket that already listens, so there is no need to wait for it.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [exporter, "--web.listen-address", f"fd://{listener.fileno()}"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/pve?target={host}"
        with (
            running(command, env=environment, pass_fds=[listener.fileno()]),
            urllib.request.urlopen(url, timeout=60) as answer,
        ):
            return str(answer.read().decode())


def check_metrics(text: str, version: str) -> None:
    families = text_string_to_metric_families(text)
    samples = {(sample.name, sample.labels.get("id")): sample for family in families for sample in family.samples}
    assert samples["pve_up", "node/pve-01"].value == 1
    assert samples["pve_up", "storage/pve-01/local"].value == 1
    assert samples["pve_up", "qemu/9000"].value == 0
    assert samples["pve_guest_info", "qemu/9000"].labels["name"] == "debian-12"
    assert samples["pve_guest_info", "qemu/100"].labels["tags"] == "a;web"
    assert samples["pve_onboot_status", "qemu/100"].value == 1
    assert samples["pve_memory_size_bytes", "node/pve-01"].value == 64 << 30
    assert samples["pve_version_info", None].labels["version"].startswith(version)


def main(program: str) -> None:
    # The stand-in's certificate is new at every start.
    warnings.filterwarnings("ignore", "Unverified HTTPS request")
    for version in ["8", "9"]:
        with stand_in(program, version) as (host, logins):
            with raises(AuthenticationError, "authenticate"):
                ProxmoxAPI(host, verify_ssl=False, timeout=30, **{**logins["password"], "password": "wrong"})
            for kind, login in logins.items():
                api = ProxmoxAPI(host, verify_ssl=False, timeout=30, **login)
                check_reads(api, version)
                upload_iso(api)
                build_vm(api)
                check_metrics(scrape(host, login), version)
                destroy_vm(api)
                print(f"PVE {version} by {kind}: proxmoxer and the exporter work")


if __name__ == "__main__":
    main(sys.argv[1])
