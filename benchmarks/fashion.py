"""Fashion-MNIST (Zalando Research, MIT licence), and a judge of samples of it.

apt-get install dataset-fashion-mnist
"""

import gzip
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from common.models.vae import VAE
from common.pixels import to_float
from common.tensors import resize_and_crop

DATA = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
SAMPLES = 1000


def read_split(name: str, count: int) -> tuple[np.ndarray, Tensor]:
    pixels = np.frombuffer(gzip.decompress((DATA / f"{name}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((DATA / f"{name}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return pixels.reshape(-1, 28, 28)[:count].copy(), torch.tensor(labels[:count]).long()


def write_pictures(folder: Path, count: int, captions: Sequence[str]) -> Path:
    """The first training pictures, each with its class's caption."""
    if not (folder / f"{count - 1:05d}.txt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for i, (pixels, label) in enumerate(zip(*read_split("train", count))):
            Image.fromarray(pixels).save(folder / f"{i:05d}.png")
            (folder / f"{i:05d}.txt").write_text(captions[label])
    return folder


def read_pixels(name: str, count: int, size: int = 32) -> tuple[Tensor, Tensor]:
    """(count, 3, size, size) in [-1, 1], and the labels."""
    data, labels = read_split(name, count)
    return to_float(resize_and_crop(torch.from_numpy(data)[:, None], size)).expand(-1, 3, -1, -1), labels


def make_judge(vae: VAE | None = None, size: int = 32) -> Callable[[Tensor, Tensor], dict[str, float]]:
    """Fréchet distance to held-out pictures in 64 principal components of ResNet-50, and a linear probe's accuracy.

    vae: the held-out pictures pass through it, since its blur is not the sampler's doing.
    """
    network = AutoModel.from_pretrained("microsoft/resnet-50").eval()

    @torch.no_grad()
    def features(pixels: Tensor) -> Tensor:
        parts = [network(resize_and_crop(part, 64) * 2.2).pooler_output.flatten(1) for part in pixels.split(100)]
        return torch.cat(parts).double()

    pixels, labels = read_pixels("t10k", 3 * SAMPLES, size)
    if vae:
        pixels = torch.cat([vae.decode(vae.encode(part[:, :, None]))[:, :, 0] for part in pixels.split(100)])
    real = features(pixels[SAMPLES:])
    centre = real.mean(0)
    axes = torch.linalg.svd(real - centre, full_matrices=False).Vh[:256].T
    real = (real - centre) @ axes
    probe = torch.linalg.lstsq(real, F.one_hot(labels[SAMPLES:]).double()).solution

    def judge(samples: Tensor, wanted: Tensor) -> dict[str, float]:
        made = (features(samples) - centre) @ axes
        a, b = real[:, :64].T.cov(), made[:, :64].T.cov()
        distance = (
            made[:, :64].mean(0).square().sum() + (a + b).trace() - 2 * torch.linalg.eigvals(a @ b).sqrt().real.sum()
        )
        return {"frechet": float(distance), "accuracy": float(((made @ probe).argmax(1) == wanted).double().mean())}

    print("real pictures:", judge(pixels[:SAMPLES], labels[:SAMPLES]))
    return judge
