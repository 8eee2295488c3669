"""Read the files of EleutherAI's sparsify: MODULE/cfg.json and sae.safetensors. The reference is eai-sparsify 1.3."""

import re
from pathlib import Path

from hookscope.analysis.autoencoders.described import (
    Described,
    Open,
    flag,
    module_place,
    not_understood,
    renamed,
    require_known,
    settings_in,
    tensors_in,
)
from hookscope.core.errors import HookscopeError

FILES = "sae.safetensors", "cfg.json"
_SETTINGS = (
    "d_in activation expansion_factor normalize_decoder num_latents k multi_topk skip_connection transcode signed"
)


def described(folder: Path) -> Described:
    settings = settings_in(folder / FILES[1])
    require_known(settings, _SETTINGS.split())
    if (activation := settings.get("activation", "topk")) not in ("topk", "groupmax"):
        raise not_understood("activation", activation)
    if flag(settings, "signed"):
        raise not_understood("signed", True)
    names = {"encoder.weight": "encoder", "encoder.bias": "encoder_bias", "W_dec": "decoder", "b_dec": "decoder_bias"}
    tensors = renamed(
        tensors_in(folder / FILES[0]), names | ({"W_skip": "skip"} if flag(settings, "skip_connection") else {})
    )
    module = folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
    unknown = f"sparsify names the module by the folder, such as layers.15.mlp, and this one is {module!r}"
    found = Described(
        tensors=tensors, place=module_place(module) or Open(unknown), activation=activation, k=settings.get("k", 32)
    )
    if not flag(settings, "transcode"):
        tensors["input_bias"] = tensors["decoder_bias"]
        return found
    if (inputs := module_place(module, "input")) is None or isinstance(found.place, Open):
        raise HookscopeError(f"{unknown}. A transcoder needs that name, so give the folder its own back.")
    if inputs.layer != found.place.layer:  # a whole block, whose input and output a glob has at one layer
        blocks = f"{module.rpartition('.')[0]}.*"
        inputs, found.place = (
            inputs._replace(site=f"{blocks}:input", layer=found.place.layer),
            found.place._replace(site=blocks),
        )
    found.place, found.output_site = inputs, found.place.site
    return found
