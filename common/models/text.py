"""The frozen text encoders, and the conditioning that they give a model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import register_pytree_node, tree_map_only

from ..errors import UserError, loading
from ..runtime.hashes import hash_tensors
from ..runtime.streaming import visiting
from . import encoder_files, hub
from .spec import ModelSpec
from .tokens import Tokenizer, companion_folder, encoder_folder, round_length

FINGERPRINT_VALUES = 1 << 16  # of each matrix
TEXTS_AT_ONCE = 8  # where many are encoded ahead. A streaming encoder's journey then serves them all.
T5_KINDS = ("t5", "mt5", "umt5")
SELF_FEEDING = ("bart", "mbart", "mvp", "plbart")  # encoder-decoders that make their decoder's input themselves


@dataclass(frozen=True)
class Condition:
    """All that a model is told about a batch, beside its latents and its timestep."""

    text: Tensor  # (B, L, D)
    mask: Tensor | None = None  # (B, L), false on the padding, which is on the right. None if nothing is padded.
    pooled: Tensor | None = None  # (B, P), from CLIP
    picture: Tensor | None = None  # (B, N, D), CLIP's features of a clip's first frame
    guidance: Tensor | None = None  # (B,), for a model that is told the scale
    references: Sequence[Tensor] = ()  # latents (1 or B, C, T, h, w) of an edit's pictures, or of a first frame
    expert: int = 0  # which transformer runs, in a model of two
    modulation: Tensor | None = None  # (B, M), from `ModulationAhead`, for this timestep alone
    prepared: Sequence[Any] = ()  # from `Family.prepare`, for latents of one size

    def features(self) -> dict[str, Tensor]:
        """Returns what the encoders have given for each text, beside its tokens."""
        return {name: x for name, x in (("pooled", self.pooled), ("picture", self.picture)) if x is not None}

    def lengths(self) -> list[int]:
        """Returns each text's tokens without the padding. It waits for the device."""
        return [self.text.shape[1]] * len(self.text) if self.mask is None else self.mask.sum(1).tolist()

    def select(self, rows: list[int] | slice, length: int, masked: bool) -> Self:
        """Returns some of the texts, padded or cropped to `length` tokens."""
        spare = length - self.text.shape[1]
        mask = self.text.new_ones(self.text.shape[:2], dtype=torch.bool) if self.mask is None else self.mask
        features: dict[str, Any] = {name: x[rows] for name, x in self.features().items()}
        text = F.pad(self.text[rows], (0, 0, 0, spare))
        return replace(self, text=text, mask=F.pad(mask[rows], (0, spare)) if masked else None, **features)

    def followed_by(self, other: Self) -> Self:
        """Returns one batch of both, which must have one length and the same references."""
        parts = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **{name: torch.cat([x, getattr(other, name)]) for name, x in parts.items()})  # type: ignore[arg-type]


# This lets CUDA graphs, uploads and FSDP find a Condition's tensors.
register_pytree_node(Condition, lambda each: (list(vars(each).values()), None), lambda parts, _: Condition(*parts))


def padded_texts(rows: Sequence[Tensor]) -> Condition:
    """Returns texts (L, D) of any lengths as one batch, with its mask."""
    mask = pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in rows], batch_first=True)
    return Condition(pad_sequence(list(rows), batch_first=True), mask)


def split_texts(batch: Condition) -> list[Condition]:
    """Returns each text without its padding and without a batch axis."""
    features: dict[str, Any] = batch.features()
    rows = enumerate(batch.lengths())
    return [Condition(batch.text[i, :n], **{name: x[i] for name, x in features.items()}) for i, n in rows]


def stack_texts(texts: Sequence[Condition], limit: int) -> Condition:
    """Undoes `split_texts`. Texts of one length need no mask, and others get one of a few lengths, up to `limit`."""
    rows = [each.text for each in texts]
    features: dict[str, Any] = {name: torch.stack([getattr(x, name) for x in texts]) for name in texts[0].features()}
    batch = replace(padded_texts(rows), **features)
    longest = batch.text.shape[1]
    if min(map(len, rows)) == longest:
        return replace(batch, mask=None)
    length = min(round_length(longest), limit) if longest <= limit else longest + -longest % 64
    return batch.select(slice(None), length, masked=True)


def load_frozen(loader: Any, what: str, name: str, dtype: torch.dtype, file: str | None = None) -> Any:
    """Loads a model with one of transformers' classes. With `file`, its name gives only the config."""
    if file:
        config = text_config(name)
        if hasattr(loader, "from_config"):  # an Auto class
            return encoder_files.load(loader.from_config, config, file, dtype)
        own = config if isinstance(config, loader.config_class) else config.get_text_config()  # as of a whole CLIP
        return encoder_files.load(loader._from_config, own, file, dtype)
    with loading(what, name):
        model, report = loader.from_pretrained(encoder_folder(name), dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"'{name}' is not a complete {what}: it lacks {sorted(report['missing_keys'])[0]}")
    return model.eval().requires_grad_(False)


def load_clip(spec: ModelSpec, dtype: torch.dtype) -> Any:
    from transformers import CLIPTextModel

    return load_frozen(CLIPTextModel, "CLIP model", str(spec.clip), dtype, spec.clip_file)


def text_config(name: str) -> Any:
    from transformers import AutoConfig

    if hub.is_weights_file(name):
        raise UserError(f"'{name}' is a single file, which has no config: give it as --text-encoder")
    with loading("text encoder", name, "--t5"):
        return AutoConfig.from_pretrained(encoder_folder(name, weights=False))


def text_width(name: str) -> int:
    return text_config(name).get_text_config().hidden_size


def check_text_encoder(name: str, length: int) -> None:
    """Refuses, from its config alone, a model that can't turn `length` tokens into a feature for each."""
    from transformers import MODEL_MAPPING

    config = text_config(name)
    if config.model_type in T5_KINDS:
        return
    kind = MODEL_MAPPING.get(type(config), None)
    needs_pictures = hasattr(kind, "get_text_features") or getattr(kind, "main_input_name", None) != "input_ids"
    if needs_pictures or (config.is_encoder_decoder and config.model_type not in SELF_FEEDING):
        cure = "use a T5, or a decoder model such as Qwen"
        raise UserError(f"the text encoder '{name}' is a {config.model_type}, which can't be run as --t5: {cure}")
    positions = getattr(config.get_text_config(), "max_position_embeddings", length)
    if length > positions:
        raise UserError(f"the text encoder '{name}' takes at most {positions} tokens: lower --t5-len")


class TextEncoder:
    """Turns texts or token ids into a feature for each token and, with CLIP, a pooled one."""

    takes_ids = True  # if false, only `encode` gives what the model was trained on
    sees_pictures = False  # if false, `encode` gives the same for any pictures
    vision: Any = None  # a model of its own for the pictures
    _hashes: tuple[str, str] | None = None  # the digest and the fingerprint, once the weights have gone

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        pooled: bool,
        device: torch.device,
        dtype: torch.dtype,
        offload: bool = False,
    ) -> None:
        """Loads the encoders. With `offload` the weights stay on the host, and stream to the device by layer."""
        import transformers

        self.name, self.tokenizer, self.device = str(spec.t5), tokenizer, device
        self.files = (spec.t5_file, spec.clip_file if pooled else None)
        if text_config(self.name).model_type in T5_KINDS:
            safe = torch.float32 if dtype == torch.float16 else dtype  # T5's activations overflow fp16
            model = load_frozen(transformers.AutoModelForTextEncoding, "text encoder", self.name, safe, spec.t5_file)
        else:
            model = self._load_decoder_model(dtype)
        self.model = model.to("cpu" if offload else device)
        self.clip_name = clip = spec.clip if pooled else None
        self.clip = load_clip(spec, dtype).to(device) if clip else None
        self.clip_tokenizer = Tokenizer(clip, spec.clip_len) if clip else None
        self.streams = offload
        self._kept: dict[str, Condition] = {}

    def _load_decoder_model(self, dtype: torch.dtype) -> Any:
        """Returns a decoder model that gives its last layer's states before the final norm."""
        return self._without_last_norm(self._load_whole(dtype))

    def _load_whole(self, dtype: torch.dtype) -> Any:
        """Loads a decoder model without its head, whose logits nothing reads, and its vision tower only if needed."""
        import transformers

        def build(config: Any, **options: Any) -> Any:
            return self._without_vision(transformers.AutoModel.from_config(config, **options))

        if file := self.files[0]:
            return encoder_files.load(build, text_config(self.name), file, dtype)
        return self._without_vision(load_frozen(transformers.AutoModel, "text encoder", self.name, dtype))

    def _without_vision(self, whole: Any) -> Any:
        if hasattr(whole, "visual") and not self.sees_pictures:
            del whole.visual
        return whole

    def _without_last_norm(self, whole: Any) -> Any:
        language = getattr(whole, "language_model", whole)
        language.config.use_cache = False
        if hasattr(language, "norm"):
            language.norm = torch.nn.Identity()
        return whole if self.sees_pictures else language

    def release(self) -> None:
        """Frees the weights. Only the tokenizers, the hashes and the texts that are kept work afterwards."""
        self._hashes = (self.digest(), self.fingerprint())
        for model in filter(None, (self.model, self.clip, self.vision)):
            model.to("meta")
        torch.cuda.empty_cache()  # or the transformer's matrices would leave holes in the encoder's segments

    @property
    def is_released(self) -> bool:
        return self._hashes is not None

    def keep_only(self, texts: Sequence[str]) -> None:
        """Encodes the only texts that will be asked for, keeps them on the host, and frees the weights."""
        kept: dict[str, Condition] = {}
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = texts[start : start + TEXTS_AT_ONCE]
            kept.update(zip(some, tree_map_only(Tensor, Tensor.cpu, split_texts(self.encode(some)))))
        self._kept = kept
        self.release()

    def offload(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()
        self.streams = True

    def _present(self) -> contextlib.AbstractContextManager[None]:
        is_away = self.streams and self.model.device != self.device
        return visiting(self.model, self.device) if is_away else contextlib.nullcontext()

    def digest(self) -> str:
        """Returns a hash of a few embeddings, alike in fp32 and bf16. Checkpoints of every version record it."""
        if self._hashes:
            return self._hashes[0]
        tables = [model.get_input_embeddings().weight for model in (self.model, self.clip) if model is not None]
        return hash_tensors({str(i): table[:64].bfloat16() for i, table in enumerate(tables)})[:12]

    def fingerprint(self) -> str:
        """Returns a hash of signs in every matrix, which tells even fine-tunes apart and is alike in any precision."""
        if self._hashes:
            return self._hashes[1]
        weights = [each for model in filter(None, (self.model, self.clip, self.vision)) for each in model.parameters()]
        signs = [weight.flatten()[:FINGERPRINT_VALUES].signbit() for weight in weights if weight.ndim > 1]
        return hash_tensors({}, sorted(hash_tensors({"": part}) for part in signs))[:12]  # names may change

    def tokenize(self, texts: Sequence[str], trim: bool = False) -> dict[str, Tensor]:
        """Returns the arrays that a shard holds: `t5_ids`, `t5_mask` and, with CLIP, `clip_ids`."""
        tokens = self.tokenizer(texts, trim)
        arrays = {"t5_ids": tokens.ids, "t5_mask": tokens.mask}
        if self.clip_tokenizer:
            arrays["clip_ids"] = self.clip_tokenizer(texts).ids
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _pooled(self, tokens: dict[str, Tensor]) -> Tensor | None:
        if self.clip is None:
            return None
        return self.clip(input_ids=tokens["clip_ids"].to(self.device).long()).pooler_output

    def _attention_mask(self, mask: Tensor) -> Tensor:
        """Gives T5 a finished bias. With a plain mask, transformers waits for the GPU to see if it hides anything."""
        if self.model.config.model_type not in T5_KINDS:
            return mask
        dtype = self.model.dtype
        return torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype)[:, None, None]

    @torch.no_grad()
    def __call__(self, tokens: dict[str, Tensor]) -> Condition:
        """Encodes what `tokenize` gives."""
        ids, mask = tokens["t5_ids"].to(self.device).long(), tokens["t5_mask"].to(self.device).bool()
        with self._present():
            text = self.model(input_ids=ids, attention_mask=self._attention_mask(mask)).last_hidden_state
        start = self.tokenizer.dropped
        return Condition(text[:, start:], mask[:, start:], self._pooled(tokens))

    @torch.no_grad()
    def encode(self, texts: Sequence[str], pictures: Sequence[Image.Image] = ()) -> Condition:
        """Encodes texts, with little padding. An encoder that `sees_pictures` reads each together with all of them."""
        if self._kept:
            batch = stack_texts([self._kept[text] for text in texts], self.tokenizer.length)
            return tree_map_only(Tensor, lambda part: part.to(self.device), batch)
        with self._present():
            return self._encode(texts, pictures)

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> Condition:
        return self(self.tokenize(texts, trim=True))


def pipeline_with(kind: str, **parts: Any) -> Any:
    """Returns one of diffusers' pipelines with only these parts."""
    import diffusers

    pipeline = getattr(diffusers, kind)
    required = [name for name, each in inspect.signature(pipeline).parameters.items() if each.default is each.empty]
    return pipeline(**dict.fromkeys(required) | parts)


class PipelineEncoder(TextEncoder):
    """Encodes texts with the `encode_prompt` of a family's own pipeline."""

    takes_ids = False

    def _load_decoder_model(self, dtype: torch.dtype) -> Any:
        whole = self._load_whole(dtype)
        whole.config.get_text_config().use_cache = False
        return whole

    def join(self, pipeline: str, folders: Mapping[str, str], encode: Callable[..., Condition], pooled: bool) -> None:
        """Puts the encoders into a pipeline, under the names in `folders`. `encode` is the family's.

        pooled: whether the model takes CLIP's features, which a pipeline that has a CLIP computes in any case.
        """
        from transformers import AutoTokenizer

        parts: dict[str, Any] = {}
        for field, folder in folders.items():
            name, model = {"t5": (self.name, self.model), "clip": (self.clip_name, self.clip)}[field]
            with loading("tokenizer", name):
                tokenizer = AutoTokenizer.from_pretrained(companion_folder(str(name), "tokenizer"))
            parts |= {folder: model, folder.replace("text_encoder", "tokenizer"): tokenizer}
        self._gives_pooled = pooled
        self._encode_with = functools.partial(encode, pipeline_with(pipeline, **parts))

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> Condition:
        condition = self._encode_with(list(texts), self.tokenizer.length, self.device)
        return condition if self._gives_pooled else replace(condition, pooled=None)
