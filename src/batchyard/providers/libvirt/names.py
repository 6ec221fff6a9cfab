"""What a cluster's things are called on a hypervisor."""

from dataclasses import dataclass

IMAGE = "batchyard-image."


def image_key(file: str) -> str | None:
    return file.split(".")[1] if file.startswith(IMAGE) else None


@dataclass(frozen=True)
class Names:
    cluster: str

    @property
    def record(self) -> str:
        """Also the name of a managed network."""
        return f"batchyard.{self.cluster}"

    def domain(self, node: str) -> str:
        return f"{self.cluster}-{node}"

    def file(self, node: str, kind: str) -> str:
        return f"{self.domain(node)}.{kind}"

    def volume(self, node: str, volume: str) -> str:
        return self.file(node, f"volume.{volume}.qcow2")

    def disks(self, node: str, life: int) -> list[str]:
        """The system disk, the seed and the console."""
        return [self.file(node, f"{life}.{kind}" if life else kind) for kind in ("root.qcow2", "seed", "console")]

    def node_of(self, file: str) -> str:
        return file.removeprefix(f"{self.cluster}-").partition(".")[0]
