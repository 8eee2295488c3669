"""The images of a row, and what its model's forward needs for them."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

_OF_TEXT = ("input_ids", "attention_mask")


@dataclass
class Images:
    """They stay as they were given, and go through the processor when their row runs, since its output is large."""

    given: list[Any]  # each is a file's bytes, or a PIL image
    text: str  # that the processor gets with them
    digest: str
    processor: Any

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"processor": None}

    @property
    def size(self) -> int:
        """The bytes that they take as they are."""
        return sum(len(one) if isinstance(one, bytes) else 4 * one.width * one.height for one in self.given)

    def processed(self) -> dict[str, Any]:
        from PIL import Image, ImageOps

        opened = [Image.open(io.BytesIO(one)) if isinstance(one, bytes) else one for one in self.given]
        upright = [ImageOps.exif_transpose(one).convert("RGB") for one in opened]
        return dict(self.processor(text=[self.text], images=[upright], add_special_tokens=False, return_tensors="pt"))

    def arguments(self, ids: np.ndarray) -> dict[str, Any]:
        """For a pass on these ids, which may go on after the prompt. A token's type follows from its id."""
        found = self.processed()
        own = found["input_ids"][0].tolist()
        for name in [name for name in found if name.endswith("token_type_ids")]:
            types = dict(zip(own, found[name][0].tolist()))
            found[name] = found[name].new_tensor([[types.get(id, 0) for id in ids.tolist()]])
        return {name: value for name, value in found.items() if name not in _OF_TEXT}
