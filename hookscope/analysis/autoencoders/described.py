"""What an autoencoder's files say, in one form for all families, and how that becomes an `Autoencoder`."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from hookscope.analysis.autoencoders.autoencoder import Activation, Autoencoder, Normalising
from hookscope.core.devices import Copies
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.sites import BRANCHES, RESID, Site


class Place(NamedTuple):
    site: str
    layer: int


class Open(NamedTuple):
    """Stands for what the files do not say, and the user has to."""

    why: str
    layer: int | None = None  # of a place whose site alone is open


@dataclass(kw_only=True)
class Described:
    """The tensors have the names and the shapes that `Autoencoder` lists."""

    tensors: dict[str, Tensor]
    place: Place | Open
    activation: Activation
    k: int | None = None
    output_site: str | None = None
    normalising: Normalising = "none"
    centre: bool | Open = False  # where it reads the stream or a branch
    scale: float | Open = 1.0  # by which the states were multiplied for its training
    scale_at_layer_0: float | Open | None = None  # where that differs
    centred_if_layer_norm: bool = False  # whether the centring came from TransformerLens, which leaves other models be

    def built(self, site: str | None, layer: int | None, centre: bool | None, scale: float | None) -> Autoencoder:
        """Take the user's word before that of the files."""
        layer = self.place.layer if layer is None else layer
        if layer is None or (isinstance(self.place, Open) and site is None):
            raise HookscopeError(
                f"{getattr(self.place, 'why', '')}. Say where it belongs, with site= and layer= "
                "(--site, --layer). Layer k is the stream after k blocks, "
                "and what is inside block N is at layer N + 1."
            )
        site = str(Site(site or self.place.site))  # type: ignore[union-attr]
        centred = (self.centre if site in (RESID, *BRANCHES) else False) if centre is None else centre
        if isinstance(centred, Open):
            raise HookscopeError(
                f"{centred.why}. Say which, with centre=True (--centre) or centre=False (--no-centre)."
            )
        stated = self.scale_at_layer_0 if layer == 0 and self.scale_at_layer_0 else self.scale
        if isinstance(factor := stated if scale is None else scale, Open):
            raise HookscopeError(f"{factor.why}. Give it as scale= (--scale), or 1 if it is in the weights already.")
        if factor != 1 and self.normalising != "none":
            raise HookscopeError(
                f"This autoencoder scales each state by itself ({self.normalising}). Leave scale= out."
            )
        self._check_shapes()
        tensors = dict(self.tensors)
        for name in tensors.keys() & ({"encoder", "decoder", "input_bias", "decoder_bias"} if factor != 1 else set()):
            tensors[name] = tensors[name] * factor if name == "encoder" else tensors[name] / factor
        weights = {name: Copies(tensor.contiguous()) for name, tensor in tensors.items()}
        return Autoencoder(
            site,
            layer,
            self.output_site,
            centred,
            _activation=self.activation,
            _k=self.k,
            _normalising=self.normalising,
            _weights=weights,
            _needs_layer_norm=centred and centre is None and self.centred_if_layer_norm,
        )

    def _check_shapes(self) -> None:
        encoder, decoder = self.tensors["encoder"], self.tensors["decoder"]
        if encoder.ndim != 2 or decoder.ndim != 2:
            raise HookscopeError(
                "Its encoder or its decoder is no matrix. One that writes to several layers is not read."
            )
        (features, width), made = encoder.shape, decoder.shape[1] if self.output_site else encoder.shape[1]
        shapes = {"encoder": [features, width], "decoder": [features, made], "skip": [made, width]}
        shapes |= {"input_bias": [width], "decoder_bias": [made]}
        for name, tensor in self.tensors.items():
            if list(tensor.shape) != shapes.get(name, [features]):
                raise HookscopeError(
                    f"Its {name} is {list(tensor.shape)}, which does not fit its encoder, {[features, width]}."
                )
            if not tensor.sum().isfinite() and name != "threshold":
                raise HookscopeError(f"Its {name} holds NaN or infinity.")
        if self.activation in ("topk", "abstopk", "groupmax") and not (
            type(self.k) is int and 0 < self.k <= features and (self.activation != "groupmax" or not features % self.k)
        ):
            raise HookscopeError(f"The setting k = {self.k!r} does not fit its {features:,} features.")


def settings_in(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise HookscopeError(f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path.name} holds no settings")
    return settings


def tensors_in(path: Path) -> dict[str, Tensor]:
    """Read them into memory as float32, so that none depends on its file any more."""
    with torch.inference_mode(False):
        return {name: tensor.to(torch.float32, copy=True) for name, tensor in safetensors.torch.load_file(path).items()}


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Give the tensors our names. A file must have just those of `names`."""
    if unknown := sorted(tensors.keys() - names.keys()):
        raise HookscopeError(
            f"hookscope does not understand the tensor {listing(unknown)}, so its features might be wrong."
        )
    if missing := sorted(names.keys() - tensors.keys()):
        raise HookscopeError(f"The tensor {listing(missing)} is missing, which its settings call for.")
    return {ours: tensors[theirs] for theirs, ours in names.items()}


def not_understood(name: str, value: Any) -> HookscopeError:
    return HookscopeError(
        f"hookscope does not understand the setting {name} = {value!r:.60}, so its features might be wrong."
    )


def require_known(settings: Mapping[str, Any], known: Collection[str]) -> None:
    for name in sorted(settings.keys() - set(known)):
        raise not_understood(name, settings[name])


def flag(settings: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := settings.get(name, default), bool):
        raise not_understood(name, value)
    return value


def module_place(name: str, side: str = "output") -> Place | None:
    """Find the place of a transformers module, such as "model.layers.3.mlp". A block's own is in the stream."""
    if re.fullmatch(r"(?:\w+\.)*(embed_tokens|embed_in|wte)", name) and side == "output":
        return Place(name.rpartition(".")[2], 0)
    if not (found := re.fullmatch(r"(?:\w+\.)*?(layers|h)\.(\d+)(?:\.([\w.]+))?", name)):
        return None
    if found[3] is None:
        return Place(RESID, int(found[2]) + (side == "output"))
    return Place(str(Site(f"{found[1]}.*.{found[3]}:{side}")), int(found[2]) + 1)
