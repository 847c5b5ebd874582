"""How JoyAI-Image reads a prompt: inside a chat template, through Qwen3-VL, after any reference pictures."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..console import warn
from ..errors import UserError, loading
from .encoders import TextEncoder
from .tokens import Tokenizer, companion_folder

MARKER = re.compile(r"(<\|\w+\|>)")
PICTURE = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
MAX_STATES = 4096  # of pictures and prompt together; upstream keeps the last ones
_warn_once = functools.cache(warn)


@functools.cache
def chat_template() -> tuple[str, int]:
    """The text around a prompt, which goes where {} is, and how many of its first states the DiT never sees."""
    from diffusers import JoyImageEditPipeline

    stock = JoyImageEditPipeline(*[None] * 6)  # it sets these in its constructor, which needs no parts
    return stock.prompt_template_encode["image"], stock.prompt_template_encode_start_idx["image"]


class ChatTokenizer(Tokenizer):
    """Only the template's markers become special tokens: a prompt that spells one out stays text."""

    def __init__(self, name: str, length: int, chat: tuple[str, int] | None = None) -> None:
        super().__init__(name, length)
        template, self.dropped = chat or chat_template()
        self._added = self.inner.get_added_vocab()
        if missing := [marker for marker in MARKER.findall(template) if marker not in self._added]:
            raise UserError(f"the tokenizer of '{name}' has no {missing[0]}: the model's template needs Qwen's")
        pieces: list[str] = MARKER.split(template)
        slot = next(i for i, piece in enumerate(pieces) if "{}" in piece)
        self._head = self._template_ids(pieces[:slot])
        self._tail = self._template_ids(pieces[slot + 1 :])
        self._before, self._after = pieces[slot].split("{}")  # plain text, whose tokens may merge with the prompt's

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        return self.inner(list(texts), add_special_tokens=False, verbose=False).input_ids

    def _template_ids(self, pieces: Sequence[str]) -> list[int]:
        rows = [[self._added[piece]] if piece in self._added else self._plain([piece])[0] for piece in pieces]
        return [token for row in rows for token in row]

    def rows(self, texts: Sequence[str]) -> list[list[int]]:
        middles = self._plain([self._before + text + self._after for text in texts])
        return [self._head + middle + self._tail for middle in middles]

    def row_with_pictures(self, text: str, sizes: Sequence[int]) -> list[int]:
        """sizes: how many tokens the vision tower makes of each picture."""
        start, pad, end = (self._added[marker] for marker in PICTURE)
        pictures = [token for size in sizes for token in (start, *[pad] * size, end)]
        before, words = self._plain([self._before, text + self._after])
        return self._head + before + pictures + words + self._tail


class JoyTextEncoder(TextEncoder):
    tokenizer_class = ChatTokenizer
    tokenizer: ChatTokenizer

    def _part_to_keep(self, whole: Any, language: Any) -> Any:
        return whole  # with the vision tower

    @functools.cached_property
    def _processor(self) -> Any:
        # Qwen3VLProcessor would do all of `_look`, but its video half imports torchvision.
        from transformers import Qwen2VLImageProcessorPil

        with loading("picture processor", self.name):
            return Qwen2VLImageProcessorPil.from_pretrained(companion_folder(self.name, "processor"))

    def _read(self, text: str) -> Tensor:
        """(L, D)."""
        states, mask, *_ = self(self.tokenize([text], trim=True))
        return states[mask]

    def _look(self, text: str, patches: Any) -> Tensor:
        """(L, D), for the pictures' tokens and then the text's."""
        sizes = patches.image_grid_thw.prod(1) // self._processor.merge_size**2
        ids = torch.tensor([self.tokenizer.row_with_pictures(text, sizes.tolist())]).to(self.device)
        is_picture = ids == self.model.config.image_token_id
        output = self.model(input_ids=ids, mm_token_type_ids=is_picture.int(), **patches)
        states = output.last_hidden_state[0, self.tokenizer.dropped :]
        if len(states) > MAX_STATES:
            _warn_once(f"the pictures and the prompt make over {MAX_STATES} tokens: as upstream, the last are kept")
        return states[-MAX_STATES:]

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> tuple[Tensor, ...]:
        """One text at a time, since lengths may differ a hundredfold."""
        if pictures:
            patches = self._processor(images=list(pictures), return_tensors="pt").to(self.device)
            states = [self._look(text, patches) for text in texts]
        else:
            states = [self._read(text) for text in texts]
        mask = pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in states], batch_first=True)
        return pad_sequence(states, batch_first=True), mask, *self._pooled(self.tokenize(texts, trim=True))
