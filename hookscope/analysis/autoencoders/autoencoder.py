"""A sparse autoencoder or a transcoder, and the place in a model where it belongs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

from hookscope.analysis.directions import Direction
from hookscope.core.devices import Copies
from hookscope.core.errors import HookscopeError

Activation = Literal["relu", "jumprelu", "gated", "topk", "abstopk", "groupmax"]
Normalising = Literal["none", "constant_norm_rescale", "layer_norm"]
Tile = tuple[int, int, Tensor]  # its first token, its first feature, and its values, [tokens, features]
_FEATURES_AT_ONCE = 1 << 22  # numbers, on a CPU and in `reconstruct`
_FEATURES_ON_DEVICE, _FEATURES_IN_CACHE = 1 << 26, 1 << 20
_DENSE_FROM = 0.02  # the share of active features from which a plain product decodes faster


@dataclass(repr=False, eq=False)
class Autoencoder:
    """What `hookscope.load_autoencoder` gives. It computes in float32, on the device of the states that it gets.

        features = sae.encode(acts.layer(sae.layer, sae.site))
        sae.decode(features), sae.reconstruct(states), sae.direction(123)

    `site` and `layer` say what it reads. A transcoder predicts another site of that layer, `output_site`.
    """

    site: str
    layer: int
    output_site: str | None  # of a transcoder
    centre: bool  # whether each state has its own mean taken off first
    _activation: Activation
    _k: int | None
    _normalising: Normalising
    # encoder and decoder, [features, width], each with its bias. Maybe input_bias, threshold, gain, offset and skip.
    _weights: dict[str, Copies] = field(default_factory=dict)
    _needs_layer_norm: bool = False  # its files ask for a centring that only a model with LayerNorm has had

    def __repr__(self) -> str:
        kind = self._activation + f" {self._k}" * (self._k is not None)
        to = f", to {self.output_site}" * (self.output_site is not None)
        return f"<Autoencoder: {self.features:,} features ({kind}) of {self.site} at layer {self.layer}{to}>"

    @property
    def features(self) -> int:
        """How many it has."""
        return len(self._weights["encoder"].values)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the states that it reads, and of those that it gives."""
        return self._weights["encoder"].values.shape[1], self._weights["decoder"].values.shape[1]

    def encode(self, states: Tensor) -> Tensor:
        """The features of `states`, [..., width], as [..., features]. For many tokens use `read`, which is sparse."""
        return self._encoded(self._inputs(states))

    def decode(self, features: Tensor, states: Tensor | None = None) -> Tensor:
        """The states that `features`, [..., features], stand for.

        `states` are those that were encoded. An autoencoder that normalises each state needs them to undo that, and a
        transcoder for its skip connection. With `centre`, they give each state its mean back.
        """
        if features.shape[-1:] != (self.features,):
            raise HookscopeError(f"decode takes [..., {self.features}], and these features are {list(features.shape)}.")
        if states is None and (self._normalising != "none" or "skip" in self._weights):
            raise HookscopeError("This autoencoder's output also depends on the states. Call decode(features, states).")
        with torch.autocast(features.device.type, enabled=False):
            output = self._summed(features.float()) + self._weight("decoder_bias", features)
            if states is None:
                return output
            inputs, scale, shift = self._normalised(self._flat(states))
            if "skip" in self._weights:
                output = output + linear(inputs, self._weight("skip", inputs))
            return output if self.output_site else output * scale + shift

    def reconstruct(self, states: Tensor) -> Tensor:
        """`states` as the autoencoder rebuilds them, in their shape. `edit` takes this as its function."""
        if self.output_site:
            raise HookscopeError(
                f"A transcoder predicts {self.output_site!r} from {self.site!r}, so it cannot stand in for its input. "
                "decode(encode(states), states) gives its prediction."
            )
        slices = self._flat(states).reshape(-1, self.widths[0]).split(max(32, _FEATURES_AT_ONCE // self.features))
        return torch.cat([self.decode(self.encode(some), some) for some in slices]).view(states.shape).to(states.dtype)

    def direction(self, feature: int) -> Direction:
        """What a feature adds for each 1 of its value, for `steer`, `project_out` or the lens."""
        feature = feature.tolist() if isinstance(feature, Tensor) else feature
        if not isinstance(feature, Integral) or not 0 <= feature < self.features:
            raise HookscopeError(f"There is no feature {feature!r}: these count from 0 to {self.features - 1}.")
        return Direction({self.layer: self._weights["decoder"].values[feature].clone()}, self.output_site or self.site)

    def require_centring_in(self, block: torch.nn.Module) -> None:
        """Refuse a model in which its trainer did not centre the states, although its files say so."""
        if self._needs_layer_norm and not any(isinstance(one, torch.nn.LayerNorm) for one in block.modules()):
            raise HookscopeError(
                "This autoencoder's files have center_writing_weights, which TransformerLens ignores in a model "
                "without LayerNorm, such as this one. Load it with centre=False (--no-centre)."
            )

    def tiles(self, states: Tensor, among: Tensor | None) -> Iterator[Tile]:
        """Give the features of `states`, [tokens, width], a small part at a time. `among` chooses some by number.

        Where features do not compete for the top k, only the chosen are computed, in tiles that a CPU's cache holds.
        """
        inputs, count = self._inputs(states), self.features if among is None else len(among)
        if self._k is None:
            step = max(1, (_FEATURES_IN_CACHE if inputs.is_cpu else _FEATURES_ON_DEVICE) >> len(inputs).bit_length())
            for first in range(0, count, step):
                part = slice(first, first + step)
                yield 0, first, self._encoded(inputs, part if among is None else among[part])
        else:
            step = max(32, (_FEATURES_AT_ONCE if inputs.is_cpu else _FEATURES_ON_DEVICE) // self.features)
            for first in range(0, len(inputs), step):
                features = self._encoded(inputs[first : first + step])
                yield first, 0, features if among is None else features.index_select(1, among)

    def _inputs(self, states: Tensor) -> Tensor:
        with torch.autocast((states := self._flat(states)).device.type, enabled=False):
            inputs, *_ = self._normalised(states)
            return inputs - self._weight("input_bias", inputs) if "input_bias" in self._weights else inputs

    def _encoded(self, inputs: Tensor, features: slice | Tensor = slice(None)) -> Tensor:
        def weight(name: str) -> Tensor:
            return self._weight(name, inputs)[features]

        with torch.autocast(inputs.device.type, enabled=False):
            return self._activated(linear(inputs, weight("encoder"), weight("encoder_bias")), weight)

    def _weight(self, name: str, beside: Tensor) -> Tensor:
        return self._weights[name].on(beside.device)

    def _flat(self, states: Tensor) -> Tensor:
        """Heads may come as [..., heads, head size]."""
        if not isinstance(states, Tensor):
            raise HookscopeError(
                f"An autoencoder takes a tensor, such as acts.layer({self.layer}), not a {type(states).__name__}."
            )
        width = self.widths[0]
        if self.site == "heads" and states.shape[-1:] != (width,) and math.prod(states.shape[-2:]) == width:
            states = states.flatten(-2)
        if states.shape[-1:] != (width,):
            raise HookscopeError(
                f"This autoencoder reads vectors of width {width}, and these states are {list(states.shape)}. Give "
                f"layer {self.layer} of {self.site!r} from the model that it was trained on."
            )
        return states.float()

    def _normalised(self, states: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """Give the states as it was trained on them, and the scale and the shift that bring an output back."""
        shift: Tensor | float = 0.0
        if self.centre or self._normalising == "layer_norm":
            states = states - (shift := states.mean(-1, keepdim=True))
        if self._normalising == "layer_norm":
            return states / ((spread := states.std(-1, keepdim=True)) + 1e-5), spread, shift
        if self._normalising == "constant_norm_rescale":
            size = states.norm(dim=-1, keepdim=True) / math.sqrt(states.shape[-1])
            return states / (size := size.masked_fill(size == 0, 1)), size, shift
        return states, 1.0, shift

    def _activated(self, inputs: Tensor, weight: Callable[[str], Tensor]) -> Tensor:
        """`inputs` are used up, since they may be large."""
        if self._activation == "relu":
            return inputs.relu_()
        if self._activation == "jumprelu":
            # A mask of floats is twice as quick on a CPU as one of truth values.
            return inputs.mul_(torch.gt(inputs.detach(), weight("threshold"), out=torch.empty_like(inputs)))
        if self._activation == "gated":
            sizes = torch.addcmul(weight("offset"), inputs, weight("gain"))
            return sizes.masked_fill_(inputs <= 0, 0).relu_()
        assert self._k is not None
        if self._activation == "groupmax":
            size = self.features // self._k
            kept = inputs.unflatten(-1, (self._k, size)).argmax(-1) + torch.arange(
                0, self.features, size, device=inputs.device
            )
        else:
            kept = (inputs.abs() if self._activation == "abstopk" else inputs).topk(self._k, sorted=False).indices
        values = inputs.gather(-1, kept)
        empty = torch.zeros_like(inputs) if inputs.requires_grad else inputs.zero_()
        return empty.scatter_(-1, kept, values if self._activation == "abstopk" else values.relu())

    def _summed(self, features: Tensor) -> Tensor:
        """A CPU adds up only the active features' vectors. An accelerator would have to wait to learn which."""
        decoder, flat = self._weight("decoder", features), features.reshape(-1, self.features)
        if not flat.is_cpu or flat.requires_grad or not len(flat):
            return features @ decoder
        active = flat.numpy() != 0
        if np.count_nonzero(active) > _DENSE_FROM * active.size:
            return features @ decoder
        places = torch.from_numpy(np.flatnonzero(active))
        starts = torch.searchsorted(places, torch.arange(0, flat.numel(), self.features, device="cpu"))
        weights = flat.reshape(-1)[places]
        summed = embedding_bag(places % self.features, decoder, starts, mode="sum", per_sample_weights=weights)
        return summed.view(*features.shape[:-1], -1)
