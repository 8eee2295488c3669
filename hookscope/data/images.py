"""Take the images out of a prompt, and lay its text out as the model's processor does."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from hookscope.chats.conversations import COLUMNS, REQUEST_COLUMN
from hookscope.chats.messages import IMAGE_MARK
from hookscope.core.errors import HookscopeError, first_line
from hookscope.core.images import Images
from hookscope.core.values import as_list, plain
from hookscope.data.limits import MAX_IMAGE_FILE, MAX_PIXELS
from hookscope.data.prompts import Prompt

COLUMN = "image"
_KINDS = ("image", "image_url", "input_image")
_HOLDERS = ("image", "image_url", "url", "path", "source", "base64")  # the fields of a part that may hold it


def with_marks(value: Any, found: list[Any]) -> Any:
    """A conversation with a mark for each image, which goes into `found`: None for one that the row's column has."""
    value = plain(value)
    if isinstance(value, list | tuple):
        return [with_marks(one, found) for one in value]
    if isinstance(value, Mapping) and value.get("type") in _KINDS:
        found.append(next((value[name] for name in _HOLDERS if value.get(name) is not None), None))
    elif _is_image(value):
        found.append(value)
    elif isinstance(value, Mapping) and "role" in value and (own := as_list(value.get("images"))):  # as Ollama has it
        parts = [*({"type": "image", "image": one} for one in own), *as_list(value.get("content"))]
        return with_marks({**value, "images": None, "content": parts}, found)
    elif isinstance(value, Mapping):
        inner = value.keys() & {*COLUMNS, REQUEST_COLUMN, "content"}
        return {**value, **{name: with_marks(value[name], found) for name in inner}}
    else:
        return value
    return {"type": "text", "text": IMAGE_MARK}


def in_column(row: Mapping[str, Any]) -> list[Any]:
    cells = [cell for name, cell in row.items() if str(name).strip().lower() in (COLUMN, f"{COLUMN}s")]
    return [one for cell in cells for one in as_list(cell) if one is not None and one != ""]


def images_refused(place: str) -> HookscopeError:
    return HookscopeError(
        f"{place} has an image, and this call cannot show it to the model: only extract, score and generate can. "
        "Remove the image, or rename its column."
    )


def read_images(given: list[Any], text: str, processor: Any, prompt: Prompt) -> tuple[Images, list[int]]:
    """With the ids that the processor makes of `text` and them."""
    contents, digest, pixels = [], xxhash.xxh3_128(), 0
    for one in given:
        content = _content(one, prompt)
        if (pixels := pixels + _pixels(content)) > MAX_PIXELS:
            raise HookscopeError(
                f"{prompt.place}: the row's images have more than the limit of {MAX_PIXELS:,} pixels. Scale them down."
            )
        contents.append(content if isinstance(content, bytes) else content.copy())  # read while its file is open
    for one in contents:  # 0x112 says which way is up
        digest.update(
            one
            if isinstance(one, bytes)
            else repr((one.size, one.getexif().get(0x112))).encode() + one.convert("RGB").tobytes()
        )
    images = Images(contents, text, digest.hexdigest(), processor)
    try:
        return images, images.processed()["input_ids"][0].tolist()
    except (OSError, ValueError, IndexError, StopIteration) as error:
        cause = re.sub(r" <_io\.BytesIO.*", "", first_line(error))
        raise HookscopeError(f"{prompt.place}: the processor cannot take this row's images ({cause}).") from error


def _is_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def _pixels(content: Any) -> int:
    """Count an image's pixels by its header, without decoding it."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except (OSError, ValueError):  # the processor's turn comes next, and says what is wrong
        return 0
    return int(image.width * image.height)


def _content(given: Any, prompt: Prompt) -> Any:
    """A PIL image, or a file's bytes."""
    if isinstance(given, Mapping):  # as OpenAI, Anthropic and `datasets` wrap one
        given = (
            f"data:;base64,{given['data']}"
            if given.get("data")
            else next(filter(None, map(given.get, ("bytes", "url", "path"))), given)
        )
    if isinstance(given, bytes) or _is_image(given):
        return given
    if isinstance(given, str) and re.match(r"\w+://", given):
        raise HookscopeError(
            f"{prompt.place}: the image {given!r:.80} is a URL, and hookscope never fetches one. Download it, and give "
            "its path, a data: URL or a PIL image."
        )
    if not isinstance(given, str | Path):
        raise HookscopeError(f"{prompt.place}: the image is {given!r:.60}. Give a path, a data: URL or a PIL image.")
    try:
        if str(given).startswith("data:"):
            return base64.b64decode(str(given).partition(",")[2])
        path = Path(given).expanduser()
        path = prompt.folder / path if prompt.folder and (prompt.folder / path).exists() else path
        if path.exists() and not path.is_file():
            raise ValueError("it is no file")
        if path.stat().st_size > MAX_IMAGE_FILE:
            raise ValueError(f"it has more than the limit of {MAX_IMAGE_FILE:,} bytes. Scale it down")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise HookscopeError(f"{prompt.place}: cannot read the image {str(given)!r:.80}: {cause}.") from error
