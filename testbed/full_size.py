"""The published models at full size without weights: their folders of configs, and their steps under a memory plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import sample_dit
import train_dit
from common.cli import Flags
from common.models import frozen as frozen_module
from common.models.footprint import Work
from common.models.frozen import Frozen
from common.models.load import Model, open_model
from common.models.modulation import ModulationAhead
from common.models.planner import Budget, MemoryPlan
from common.models.sequence_parallel import Share
from common.models.text import Condition
from common.runtime import compiling, fsdp
from common.runtime.counting import storages
from common.runtime.graphs import Graphed, default_capture
from common.runtime.ranks import World
from common.runtime.teams import form_teams
from common.sampling.flow import Flow, Prompts
from common.sampling.job import Job
from common.sampling.memory import SamplingMemory, plan_memory
from common.training import lora
from common.training.memory import Planner, TrainingMemory
from common.training.objective import DENOISER, flow_loss
from common.training.optimizer import Optimizer
from common.training.plan import Plan
from common.training.setup import build_model
from testbed import family_models, joyai_models, models
from testbed.counting import MemoryUnderFsdp

T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
QWEN_VL = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_VL |= {"num_attention_heads": 28, "num_key_value_heads": 4}
QWEN3 = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
KLEIN = {"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680}
QWEN_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
WAN: dict[str, dict[str, Any]] = {  # where each differs from 2.1's 14B
    "wan": {},
    "wan-small": {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    "wan-5b": {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
    "a14b": {},
    "a14b-i2v": {"in_channels": 36},
}
WAN_5B_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
WAN_5B_VAE |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


def _parts(name: str) -> dict[str, Any]:
    """Returns each part's model or config. The defaults of diffusers' classes are the largest published models."""
    flux_vae = functools.partial(models.sdxl_vae, "full", latent_channels=16)
    if name in ("flux", "kontext"):
        encoders = {"text_encoder": transformers.CLIPTextConfig(**CLIP), "text_encoder_2": transformers.T5Config(**T5)}
        return {"transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True), "vae": flux_vae(), **encoders}
    if name.startswith("qwen"):
        parts = {"transformer": diffusers.QwenImageTransformer2DModel(zero_cond_t=name == "qwen-2511")}
        encoder = transformers.Qwen2_5_VLConfig(text_config=QWEN_VL, vision_config=QWEN_VISION)
        return parts | {"vae": diffusers.AutoencoderKLQwenImage(), "text_encoder": encoder}
    if name in WAN:
        folders = ("transformer", "transformer_2") if name.startswith("a14b") else ("transformer",)
        parts = dict.fromkeys(folders, diffusers.WanTransformer3DModel(**WAN[name]))
        statistics = {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
        vae = diffusers.AutoencoderKLWan(**WAN_5B_VAE | statistics if name == "wan-5b" else {})
        return parts | {"vae": vae, "text_encoder": transformers.UMT5Config(vocab_size=256_384, **T5)}
    encoder = transformers.Qwen3Config(**QWEN3)
    if name == "z-image":
        return {"transformer": diffusers.ZImageTransformer2DModel(), "vae": flux_vae(), "text_encoder": encoder}
    transformer = diffusers.Flux2Transformer2DModel(guidance_embeds=False, **KLEIN)
    return {"transformer": transformer, "vae": diffusers.AutoencoderKLFlux2(), "text_encoder": encoder}


def save_outline(name: str, folder: Path) -> Path:
    """Saves a pipeline's configs at their published sizes, with a small tokenizer."""
    if name == "joyai":
        joyai_models.joyai("tiny").save_pretrained(folder)
        full = joyai_models.in_bf16("full", torch.device("meta"))
        parts = {"transformer": full.transformer, "vae": full.vae, "text_encoder": full.text_encoder.config}
    else:
        (family_models.MAKERS | family_models.RELATIVES)[name.removesuffix("-small")]().save_pretrained(folder)
        with torch.device("meta"):
            parts = _parts(name)
    for part, model in parts.items():
        (folder / part / "config.json").write_text(model.to_json_string())
    for file in folder.glob("*/*.safetensors"):
        file.unlink()
    return folder


@dataclasses.dataclass
class Case:
    """A LoRA of rank 16 and one picture or clip, with the scripts' default flags and some more."""

    folder: Path
    shape: tuple[int, int, int]  # (T, H, W) in pixels
    text: int  # tokens of a caption
    flags: str = ""
    dtype: torch.dtype = torch.bfloat16
    has_reference: bool = False

    def __post_init__(self) -> None:
        self.model: Model = open_model(self.folder)
        self.flow = Flow(self.model.family, self.model.config, self.model.spec)
        extent = self.model.spec.vae_on_meta(self.dtype).latent_shape(*self.shape)[1:]
        self.work = Work(1, extent, self.text, [self.model.spec.reference_extent(extent)] * self.has_reference)
        self._training = train_dit.parse_flags(
            f"--data unread --init {self.folder} --lora-rank 16 {self.flags}".split()
        )

    def planner(self, ranks: int = 1) -> Planner:
        flow, samples = self.flow, self._training.batch
        return Planner(self._training, flow.family, flow.config, flow.spec, self.work, samples, ranks, self.dtype, {})

    def plan_sampling(self, budget: Budget) -> SamplingMemory:
        """Returns the sampler's plan, which it prints."""
        sizes = "--frames {} --height {} --width {}".format(*self.shape)
        if self.has_reference:
            Image.new("RGB", self.shape[:0:-1]).save(self.folder / "reference.png")
            sizes += f" --image {self.folder}/reference.png"
        flags, model = sample_dit.parse_flags(f"--model {self.folder} --prompt cat {sizes} {self.flags}".split())
        job = Job("sample_dit.py", flags, sample_dit.requests_for(flags, model), {})
        return plan_memory(flags, model, job, 1, budget, sample_dit.choose_precisions(flags, model, self.dtype), True)

    def _load(self, frozen: Frozen, memory: MemoryPlan, device: torch.device) -> ModulationAhead | None:
        def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
            return torch.randn(len(range(shape[0])[rows]), *shape[1:], dtype=self.dtype, device=device).mul_(0.01)

        return frozen.load(memory.placement, source, None, device)

    def _inputs(self, rows: int, device: torch.device) -> tuple[Tensor, Condition]:
        config = self.flow.config
        text, pooled = (
            torch.randn(rows, *size, dtype=self.dtype, device=device)
            for size in ((self.text, config.text_dim), (config.pooled_dim,))
        )
        latents = torch.randn(rows, config.out_channels, *self.work.extent, device=device)
        references = [latents.new_zeros(*latents.shape[:2], *extent) for extent in self.work.references]
        return latents, Condition(text, pooled=pooled if config.pooled_dim else None, references=references)

    def trainer(self, memory: TrainingMemory, world: World, compile: bool = False) -> Callable[[int], object]:
        """Builds the trainer's model on random weights. Returns what takes a step of so many micro-batches."""
        flags: Flags = self._training
        mesh, plan = fsdp.make_mesh(world, memory.shards), Plan(1e-4, 0, 0, 0.0, compile)
        share = Share(form_teams(memory.team))

        def load_base(denoiser: nn.Module) -> ModulationAhead | None:
            return self._load(Frozen(self.flow.family, denoiser, flags.quantize), memory, world.device)

        model, ahead = build_model(flags, plan, memory, self.flow, mesh, self.dtype, load_base)
        fsdp.fill(model[DENOISER], lambda *_: torch.tensor(0.001), lora.is_adapter)
        optimizer = Optimizer(model, mesh, set(), self.dtype, with_frozen=False)

        def step(micro_batches: int) -> None:
            latents, condition = self._inputs(memory.batch, world.device)
            batch = {"latents": latents, "noise": -latents, "sigma": latents.new_full((len(latents),), 0.5)}
            batch |= {"modulation": ahead.compute([(1000 * batch["sigma"], condition)])[0]} if ahead else {}
            for left in reversed(range(micro_batches)):
                fsdp.defer(model, bool(left), bool(left))
                flow_loss(self.flow, model, batch | {"condition": condition, "share": share})["loss"].mean().backward()
            optimizer.collect_gradients()
            optimizer.step(1e-4, 1, 0.99)

        return step

    def sampler(self, memory: SamplingMemory, device: torch.device) -> Callable[[int], object]:
        """Builds the sampler's transformer on random weights. Returns what takes so many steps."""
        frozen = self.model.frozen(self.dtype, self._training.quantize)
        ahead = self._load(frozen, memory, device)
        fsdp.allocate(frozen.model, device)
        denoiser = Graphed(
            functools.partial(self.flow.family.predict, frozen.model), default_capture(device, memory.graphs)
        )
        noise, condition = self._inputs(memory.batch, device)
        prompts = Prompts(condition, condition, self.flow.spec.usual_guidance, apart=False)
        euler = dataclasses.replace(self.flow, spec=self.flow.spec.replace(scheduler=None))
        sigmas = mock.patch.object(Flow, "schedule", lambda _, steps, *__: [1 - i / steps for i in range(steps + 1)])
        return sigmas(lambda steps: euler.sample(denoiser, noise, prompts, steps, ahead=ahead))


class _OnGpu(MemoryUnderFsdp):
    """Among fake tensors, the CPU stands for the GPU, and the meta device for the host."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, Tensor) and x.device.type == "cpu"]
        for storage in storages(made) - storages(args):
            self.watch(storage)
        return result


@contextlib.contextmanager
def counting(ranks: int = 1) -> Iterator[tuple[World, MemoryUnderFsdp]]:
    """Runs the block on fake tensors, which take no memory, and counts what it would hold on a GPU."""

    def arena(size: int, pinned: bool) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="meta")

    def load_among_fakes(*args: Any) -> Any:
        """The model is built on the meta device first, which a fake tensor can't be moved to."""
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(memory)
        return load(*args)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    load, memory = Frozen.load, _OnGpu()
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        patches: Any = (
            mock.patch.object(Frozen, "load", load_among_fakes),
            mock.patch.object(fsdp, "check_host_memory", lambda _: None),
            mock.patch.object(frozen_module, "host_arena", arena),
            mock.patch.object(compiling, "host_arena", arena),
            mock.patch("weakref.getweakrefs", lambda _: []),  # torch won't swap weights that have some, as fakes do
        )
        for patch in patches:
            stack.enter_context(patch)
        yield World(0, ranks, torch.device("cpu")), memory
