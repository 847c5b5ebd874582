"""A Qwen-VL that reads an edit's prompt after its reference pictures."""

import functools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..errors import loading
from .text import Condition, TextEncoder, padded_texts
from .tokens import ChatTokenizer, companion_folder

PICTURE = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
# What the published processors need. Their folder may also hold weights, a .git and the user's own files.
PROCESSOR_FILES = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
)


def copy_processor(encoder: str, pipeline: Path) -> None:
    """Gives an exported pipeline its encoder's processor, which is copied, since loading it needs torchvision."""
    source = companion_folder(encoder, "processor")
    (pipeline / "processor").mkdir()
    for file in filter(Path.is_file, (Path(source, name) for name in PROCESSOR_FILES)):
        shutil.copyfile(file, pipeline / "processor" / file.name)


class PictureTextEncoder(TextEncoder):
    """Reads a prompt inside a chat template, after any reference pictures."""

    tokenizer: ChatTokenizer
    sees_pictures = True

    @functools.cached_property
    def _processor(self) -> Any:
        # The whole processor would do all of `_encode`, but its video half imports torchvision.
        from transformers import Qwen2VLImageProcessorPil

        with loading("picture processor", self.name):
            return Qwen2VLImageProcessorPil.from_pretrained(companion_folder(self.name, "processor"))

    def row(self, pictures: Sequence[list[int]], text: str) -> list[int]:
        """Returns the ids of the whole input, given those of each picture."""
        return self.tokenizer.row_after(pictures, text)

    def read(self, text: str, patches: Any) -> Tensor:
        """Returns the states (L, D) of the pictures' tokens and then the text's."""
        sizes = patches.image_grid_thw.prod(1) // self._processor.merge_size**2
        start, pad, end = self.tokenizer.marker_ids(PICTURE)
        ids = torch.tensor([self.row([[start, *[pad] * size, end] for size in sizes.tolist()], text)]).to(self.device)
        is_picture = ids == self.model.config.image_token_id  # without it, the pictures get a text's positions
        output = self.model(input_ids=ids, mm_token_type_ids=is_picture.int(), use_cache=False, **patches)
        return output.last_hidden_state[0, self.tokenizer.dropped :]

    def _read_alone(self, text: str) -> Tensor:
        condition = self(self.tokenize([text], trim=True))
        return condition.text[condition.mask]

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> Condition:
        """Encodes one text at a time, since lengths may differ a hundredfold."""
        if pictures:
            patches = self._processor(images=list(pictures), return_tensors="pt").to(self.device)
            states = [self.read(text, patches) for text in texts]
        else:
            states = list(map(self._read_alone, texts))
        return replace(padded_texts(states), pooled=self._pooled(self.tokenize(texts, trim=True)))
