"""Members' test logits, kept on disk so that equal weights run once on each data set."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from logifold.data.images import ImageData
from logifold.files import fingerprint, tensor_digest
from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.report.results import write_files
from logifold.society.storage.tensors import contents


class CachedOutputs:
    """Call it for a member's (rows, targets) logits on the data's test split."""

    def __init__(self, data: ImageData, cache: Path) -> None:
        self.data, self.cache, self.digest = data, cache, tensor_digest(data.test.images)

    def __call__(self, networks: Runner, member: Member) -> Tensor:
        key = [member.body.network, contents(member.weights or {}), member.body.steps, self.digest]
        name = f"{fingerprint(key)}.safetensors"
        if not (self.cache / name).exists():
            found = networks.logits(member, (images for images, _ in self.data.test_dataloader()))
            write_files(self.cache, {name: save({"logits": found.cpu().contiguous()})})
        return load_file(self.cache / name)["logits"]
