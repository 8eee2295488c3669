"""`load_autoencoder`: find an autoencoder's files, on this machine or on the hub, and tell their family."""

import math
import os
import re
import zipfile
from numbers import Real
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError

from hookscope.analysis.autoencoders import gemma_scope, sae_lens, sparsify
from hookscope.analysis.autoencoders.autoencoder import Autoencoder
from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.keywords import public
from hookscope.core.options import check_count

# Each family's files, its weights first, and what reads them.
_FAMILIES = {
    sae_lens.FILES: sae_lens.described,
    sparsify.FILES: sparsify.described,
    gemma_scope.FIRST_FILES: gemma_scope.first_described,
    gemma_scope.SECOND_FILES: gemma_scope.second_described,
}
FILE_NAMES = sorted({name for files in _FAMILIES for name in files})


@public
def load_autoencoder(
    path: str | Path,
    *,
    site: str | None = None,
    layer: int | None = None,
    centre: bool | None = None,
    scale: float | None = None,
    revision: str | None = None,
) -> Autoencoder:
    """Open a sparse autoencoder or a transcoder of SAELens, sparsify or Gemma Scope. Nothing is unpickled.

        sae = hookscope.load_autoencoder("jbloom/GPT2-Small-SAEs-Reformatted/blocks.8.hook_resid_pre", centre=True)
        found = hookscope.read(model, texts, sae)

    `path` is a folder, one of its files, or "owner/repo/subfolder" on the hub. A setting that is not understood is
    refused by name, and so are files that leave one of these open, until you give it: `site` and `layer`; `centre`,
    whether each state has its own mean taken off; and `scale`, by which the states are multiplied first.
    """
    if layer is not None:
        check_count("layer", layer, 0)
    if centre not in (None, True, False):
        raise HookscopeError(f"centre= is True or False, not {centre!r:.60}.")
    if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
        raise HookscopeError(f"scale= is a number above zero, not {scale!r:.60}.")
    folder, named = _found(path, revision)
    families = [files for files in _FAMILIES if (folder / files[0]).is_file() and named in (None, *files)]
    if len(families) != 1:
        inside = sorted(
            {str(file.parent.relative_to(folder)) for files in _FAMILIES for file in folder.glob(f"*/{files[0]}")}
        )
        remedy = f"Name one of its folders: {listing(inside, 5)}." if inside else "Give a folder with one of those."
        weights = ", ".join(files[0] for files in _FAMILIES)
        raise HookscopeError(f"{path} is not one autoencoder, which has its weights in one of {weights}. {remedy}")
    try:
        return _FAMILIES[families[0]](folder).built(site, layer, centre, scale)
    except HookscopeError as error:
        raise HookscopeError(f"Cannot load {path}. {error}") from None
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        SafetensorError,
        zipfile.BadZipFile,
    ) as error:
        raise HookscopeError(f"Cannot load {path}: a file is missing or damaged ({first_line(error)}).") from error


def _found(path: str | Path, revision: str | None) -> tuple[Path, str | None]:
    """Give the folder, and the file in it that was named. Links stay as they are, since a path may say the place."""
    local = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    if not local.exists():
        name = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.+?))?/?", path) if isinstance(path, str) else None
        if name is None:
            raise HookscopeError(f"There is no {path}. Give a folder, or 'owner/repo/subfolder' on the hub.")
        inside = Path(name[2] or "")
        folder = inside.parent if inside.name in FILE_NAMES else inside
        try:
            wanted = [(folder / file).as_posix() for file in FILE_NAMES]
            local = Path(huggingface_hub.snapshot_download(name[1], revision=revision, allow_patterns=wanted)) / inside
        except Exception as error:  # those of the hub's HTTP library, which differs between its versions
            raise HookscopeError(
                f"There is no folder {path}, and the hub does not give it ({first_line(error)})."
            ) from error
    return (local.parent, local.name) if local.is_file() else (local, None)
