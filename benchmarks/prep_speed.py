"""Prep beside the usual method: the whole tar in memory, 32 threads, full decode, crop, bicubic resize.

    python -m benchmarks.prep_speed

The pictures are 1.4 MP JPEG mosaics of scikit-image's photographs at their own resolution. On the host it
compares CPU time, pixels and memory, with no model; CPU time and memory include the workers'.
Clips are 33 frames of 1080p H.264 that pans over such a mosaic, beside converting whole frames on threads.
On a GPU it compares a whole job with the bare VAE.
"""

import contextlib
import io
import itertools
import os
import resource
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import skimage.data
import torch
from PIL import Image

import prep_latents
from benchmarks.timing import Turn, race, show
from common.pixels import psnr, to_float
from common.prep.batches import PixelBatch
from common.prep.decode import SampleDecoder
from common.prep.resume import ShardFolder
from common.runtime.workers import Workers, prefetch
from common.sources.find import find_sources
from testbed import models
from testbed.local_ranks import run_ranks

CLIP_FRAMES = 33


def mosaic(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "coffee", "chelsea", "rocket")]
    image = Image.new("RGB", (width, height))
    for y in range(-int(rng.integers(300)), height, 300):
        for x in range(-int(rng.integers(450)), width, 450):
            image.paste(photos[rng.integers(4)], (x, y))
    return image


def write_tar(path: Path, count: int) -> Path:
    rng, files = np.random.default_rng(0), []
    for width, height in [(1376, 1032), (1032, 1376), (1450, 967), (1190, 1190)] * 8:
        mosaic(width, height, rng).save(data := io.BytesIO(), "JPEG", quality=85)
        files.append(data.getvalue())
    with tarfile.open(path, "w") as archive:
        for i in range(count):
            for suffix, content in (("jpg", files[i % len(files)]), ("txt", b"a photo of a cat")):
                info = tarfile.TarInfo(f"{i:06d}.{suffix}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path


def write_parquet(path: Path, tar: Path) -> Path:
    """The tar's pictures, in row groups of 100 as Hugging Face datasets write them."""
    with tarfile.open(tar) as archive:
        files = ((info.name, archive.extractfile(info)) for info in archive if info.name.endswith(".jpg"))
        # Each ends in its own name, or parquet would store the equal ones once.
        images = [{"bytes": file.read() + name.encode(), "path": name} for name, file in files if file]
    pq.write_table(pa.table({"image": images, "text": ["a photo of a cat"] * len(images)}), path, row_group_size=100)
    return path


def write_zip(path: Path, tar: Path) -> Path:
    with tarfile.open(tar) as archive, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        for info in archive:
            if file := archive.extractfile(info):
                zipped.writestr(info.name, file.read())
    return path


def write_videos(folder: Path, count: int) -> Path:
    folder.mkdir()
    scene = np.asarray(mosaic(2400, 1400, np.random.default_rng(0)))
    with av.open(str(folder / "0.mp4"), "w") as video:
        stream = video.add_stream("libx264", 30, width=1920, height=1080, pix_fmt="yuv420p")
        stream.codec_context.colorspace = 1  # BT.709
        for i in range(3 * CLIP_FRAMES):
            frame = av.VideoFrame.from_ndarray(scene[3 * i : 3 * i + 1080, 4 * i : 4 * i + 1920].copy(), "rgb24")
            video.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        video.mux(stream.encode())
    for i in range(1, count):
        os.link(folder / "0.mp4", folder / f"{i}.mp4")
    return folder


def crop_and_resize(image: Image.Image) -> np.ndarray:
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return np.asarray(image.crop((left, top, left + side, top + side)).resize((256, 256), Image.Resampling.BICUBIC))


def whole_frames(folder: Path) -> Iterator[np.ndarray]:
    def decode(path: Path) -> np.ndarray:
        with av.open(str(path)) as video:
            frames = np.stack([crop_and_resize(frame.to_image()) for frame in video.decode(video=0)])
        return frames.reshape(-1, CLIP_FRAMES, 256, 256, 3)

    with ThreadPoolExecutor(2) as pool:
        for clips in pool.map(decode, sorted(folder.iterdir())):
            yield from clips


def usual_method(tar: Path) -> Iterator[np.ndarray]:
    def decode(data: bytes) -> np.ndarray:
        return crop_and_resize(Image.open(io.BytesIO(data)).convert("RGB"))

    with tarfile.open(tar) as archive:
        members = {info.name: file.read() for info in archive if (file := archive.extractfile(info))}
    with ThreadPoolExecutor(32) as pool:
        yield from pool.map(decode, [data for name, data in members.items() if name.endswith(".jpg")])


def batches(args: Any, workers: Workers, device: str = "cpu") -> Iterator[PixelBatch]:
    rules = prep_latents.caption_rules(args)
    sources = dict(enumerate(find_sources(args.src, Path(args.out), args.shard_size, rules)))
    decoder = SampleDecoder([(256, 256)], exact=args.exact_decode, frames=args.frames, rules=rules)
    return prefetch(prep_latents.read_batches(args, sources, decoder, torch.device(device), workers), 1)


def our_method(source: Path, *flags: str) -> Iterator[np.ndarray]:
    args, _ = prep_latents.parse_flags(["--src", str(source), "--out", str(source.parent / "out"), *flags])
    with contextlib.closing(prep_latents.start_workers(args)) as workers:
        for batch in batches(args, workers):
            yield from batch.pixels.squeeze(1).numpy() if batch.keys else ()


def cpu_seconds(results: Iterator[np.ndarray]) -> tuple[float, float]:
    """To make them all: with the workers, and in this process alone."""
    before = os.times()
    sum(1 for _ in results)
    spent = np.subtract(os.times(), before)  # user and system, then the children's
    return spent[:4].sum(), spent[:2].sum()


def added_memory(method: Any, tar: Path) -> float:
    """MB by which one pass raises a fresh process's peak, and the most that its workers hold of their own."""
    before, in_workers = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for _ in itertools.islice(method(tar), 0, None, 100):
        in_workers = max(in_workers, sum(child.memory_full_info().uss for child in psutil.Process().children()))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024 + in_workers / 2**20


def measure_host() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = write_tar(Path(folder) / "small.tar", 300), write_tar(Path(folder) / "large.tar", 3000)
        methods: dict[str, Any] = {
            "usual": usual_method,
            "ours": our_method,
            "ours, exact": lambda tar: our_method(tar, "--exact-decode"),
        }
        seconds, own = {}, {}
        for name, method in methods.items():
            seconds[name], own[name] = cpu_seconds(method(large))
        others = {
            "parquet": write_parquet(Path(folder) / "a.parquet", large),
            "zip": write_zip(Path(folder) / "a.zip", large),
        }
        for kind, path in others.items():
            seconds[f"ours, {kind}"], own[f"ours, {kind}"] = cpu_seconds(our_method(path))
        pixels = {name: to_float(torch.from_numpy(np.stack(list(method(small))))) for name, method in methods.items()}
        return {
            "pictures_per_cpu_second": {name: 3000 / value for name, value in seconds.items()},
            "speedup": {name: seconds["usual"] / value for name, value in seconds.items()},
            "ms_a_picture_in_the_main_process": {name: value / 3 for name, value in own.items()},
            "psnr_db": {name: psnr(value, pixels["usual"]) for name, value in pixels.items()},
            "added_memory_mb": {
                f"{name}, {count} pictures": run_ranks(1, added_memory, methods[name], tar)[0]
                for name in ("usual", "ours")
                for count, tar in ((300, small), (3000, large))
            }
            | {f"ours, {kind}": run_ranks(1, added_memory, our_method, path)[0] for kind, path in others.items()},
        }


def measure_clips() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        one, many = write_videos(Path(folder) / "one", 1), write_videos(Path(folder) / "many", 16)
        flags = ["--caption", "a cat", "--frames", str(CLIP_FRAMES)]
        methods: dict[str, Any] = {
            "whole frames": whole_frames,
            "ours": lambda source: our_method(source, *flags),
            "ours, exact": lambda source: our_method(source, *flags, "--exact-decode"),
        }
        seconds = {name: cpu_seconds(method(many)) for name, method in methods.items()}
        pixels = {name: to_float(torch.from_numpy(np.stack(list(method(one))))) for name, method in methods.items()}
    return {
        "clips_per_cpu_second": {name: 48 / total for name, (total, _) in seconds.items()},
        "speedup": {name: seconds["whole frames"][0] / total for name, (total, _) in seconds.items()},
        "ms_a_clip_in_the_main_process": {name: 1000 * own / 48 for name, (_, own) in seconds.items()},
        "psnr_db": {name: psnr(value, pixels["whole frames"]) for name, value in pixels.items()},
    }


def measure_gpu(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    """From three tars to three shards with SDXL's VAE in fp16, without loading the model."""
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), 4096
        models.sdxl_vae("full", force_upcast=False).save_pretrained(folder / "vae")
        for i in (1, 2):
            os.link(write_tar(folder / "0.tar", count) if i == 1 else folder / "0.tar", folder / f"{i}.tar")
        flags = f"--src {folder}/*.tar --vae {folder}/vae --t5 {models.save_t5(folder / 't5')}"
        flags += f" --clip none --out {folder}/out"
        args, _ = prep_latents.parse_flags(flags.split())
        workers = prep_latents.start_workers(args)
        encoder = prep_latents.LatentEncoder(args, torch.device("cuda:0"))
        x = torch.randn(128, 3, 256, 256, device="cuda", dtype=torch.float16)

        def bare() -> None:
            for _ in range(16):
                encoder.vae.model.encode(x)

        def job() -> None:
            prep_latents.encode_all(
                batches(args, workers, "cuda:0"), encoder, ShardFolder(folder / "out", {}, 3, False, {}), 3
            )

        with turn(), contextlib.closing(workers):
            race({"warm-up": bare}, 1)
            seconds = race({"bare": bare, "job": job}, 2)
            torch.cuda.empty_cache()
    rates = {"bare_vae": 16 * 128 / seconds["bare"], "prep": 3 * count / seconds["job"]}
    return {"pictures_per_second": rates, "share": rates["prep"] / rates["bare_vae"]}


if __name__ == "__main__":
    show(measure_host())
    show(measure_clips())
    if torch.cuda.is_available():
        show(measure_gpu())
