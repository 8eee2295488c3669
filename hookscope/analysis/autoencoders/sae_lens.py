"""Read the files of SAELens: cfg.json and sae_weights.safetensors. The reference is sae-lens 6.61."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from hookscope.analysis.autoencoders.described import (
    Described,
    Open,
    Place,
    flag,
    module_place,
    not_understood,
    renamed,
    require_known,
    settings_in,
    tensors_in,
)
from hookscope.core.errors import HookscopeError
from hookscope.core.sites import ATTN, HEADS, MLP, NEURONS, RESID

FILES = "sae_weights.safetensors", "cfg.json"
_ACTIVATIONS: dict[str, Any] = {"standard": "relu"} | {name: name for name in ("gated", "jumprelu", "topk", "abstopk")}
_TRANSCODER = re.compile(r"(?:(topk|jumprelu)_)?(skip_)?transcoder")
_SETTINGS = """architecture d_in d_sae d_out dtype device metadata apply_b_dec_to_input normalize_activations
    reshape_activations k rescale_acts_by_decoder_norm""".split()  # noqa: SIM905
_OF_TRAINING = (
    r"\w*_coefficient|\w*_warm_up_steps|jumprelu_\w+|decoder_init_norm|lp_norm|target_l0|use_sparse_activations"
)
# Of TransformerLens's options for loading, these change no state that is read here, or are looked at below.
_LOADING = """center_writing_weights center_unembed fold_ln fold_value_biases refactor_factored_attn_matrices n_devices
    device_map dtype torch_dtype attn_implementation trust_remote_code revision checkpoint_index checkpoint_value
    default_prepend_bos n_ctx""".split()  # noqa: SIM905
_AFTER_BLOCK = {"hook_resid_post": RESID, "hook_out": RESID, "hook_mlp_out": MLP, "hook_attn_out": ATTN}
_AFTER_BLOCK |= {"attn.hook_z": HEADS, "mlp.hook_post": NEURONS}
_MLP_INPUT = "mlp.hook_in"


def described(folder: Path) -> Described:
    settings, tensors = settings_in(folder / FILES[1]), tensors_in(folder / FILES[0])
    is_old = "metadata" not in settings  # from before version 6, when all settings lay side by side
    if is_old:
        settings = _in_todays_form(settings)
    require_known(settings, [*_SETTINGS, *(name for name in settings if re.fullmatch(_OF_TRAINING, name))])
    architecture, about = settings.get("architecture"), settings["metadata"]
    transcoder = _TRANSCODER.fullmatch(str(architecture))
    if not transcoder and architecture not in _ACTIVATIONS:
        raise not_understood("architecture", architecture)
    activation = _ACTIVATIONS[transcoder[1] or "standard"] if transcoder else _ACTIVATIONS[str(architecture)]
    normalising = settings.get("normalize_activations") or "none"
    if normalising not in (
        "none",
        *(() if transcoder else ("expected_average_only_in", "constant_norm_rescale", "layer_norm")),
    ):
        raise not_understood("normalize_activations", normalising)
    if settings.get("reshape_activations", "none") not in ("none", "hook_z"):
        raise not_understood("reshape_activations", settings["reshape_activations"])
    if about.get("hook_head_index") is not None:
        raise not_understood("hook_head_index", about["hook_head_index"])
    loading = about.get("model_from_pretrained_kwargs") or {}
    require_known(loading, _LOADING)
    hook, tensors = about.get("hook_name"), _tensors(tensors, activation, bool(transcoder and transcoder[2]))
    if flag(settings, "apply_b_dec_to_input", not transcoder):
        tensors["input_bias"] = tensors["decoder_bias"]
    if flag(settings, "rescale_acts_by_decoder_norm"):
        _fold_decoder_norms(tensors)
    found = Described(tensors=tensors, place=_place(hook, loading), activation=activation, k=settings.get("k"))
    found.centre = flag(loading, "center_writing_weights")
    found.centred_if_layer_norm = about.get("model_class_name") in ("HookedTransformer", "TransformerBridge")
    if is_old and "center_writing_weights" not in loading and not module_place(str(hook)):
        found.centre = Open(
            "These files do not say whether the states were centred (center_writing_weights). TransformerLens did that "
            "by default in models with LayerNorm, such as GPT-2, and sae-lens's pretrained_saes.yaml names the releases"
        )
    if normalising == "expected_average_only_in":
        found.scale = Open(
            "With normalize_activations = 'expected_average_only_in' the states were multiplied by a factor that is "
            "not in these files, but in sae-lens's pretrained_saes.yaml, as norm_scaling_factor (where that "
            "overrides normalize_activations instead, write its value into cfg.json)"
        )
    else:
        found.normalising = normalising  # type: ignore[assignment]
    if transcoder:
        found.output_site = _output_site(about.get("hook_name_out"), found, loading)
    return found


def _in_todays_form(old: dict[str, Any]) -> dict[str, Any]:
    """Such a file also holds all options of its training, so only those that sae-lens itself reads are looked at."""
    names = {
        "hook_point": "hook_name",
        "hook_point_head_index": "hook_head_index",
        "activation_fn_str": "activation_fn",
    }
    old = {names.get(name, name): value for name, value in old.items()}
    settings = {"architecture": "standard"} | {name: old[name] for name in _SETTINGS if name in old} | {"metadata": old}
    if isinstance(normalises := old.get("normalize_activations"), bool):
        settings["normalize_activations"] = "expected_average_only_in" if normalises else "none"
    function, arguments = old.get("activation_fn") or "relu", old.get("activation_fn_kwargs") or {}
    if function not in ("relu", "topk"):
        raise not_understood("activation_fn", function)
    if function == "topk" or settings["architecture"] == "topk":
        settings |= {
            "architecture": "abstopk" if arguments.get("signed") else "topk",
            "k": arguments.get("k", old.get("k")),
        }
    return settings


def _tensors(tensors: dict[str, Tensor], activation: str, skips: bool) -> dict[str, Tensor]:
    if "scaling_factor" in tensors and (tensors["scaling_factor"] == 1).all():
        del tensors["scaling_factor"]
    if "log_threshold" in tensors:
        tensors["threshold"] = tensors.pop("log_threshold").exp()
    names = {"W_enc": "encoder", "W_dec": "decoder", "b_dec": "decoder_bias"} | ({"W_skip": "skip"} if skips else {})
    gate = {"b_gate": "encoder_bias", "r_mag": "gain", "b_mag": "offset"}
    names |= gate if activation == "gated" else {"b_enc": "encoder_bias"}
    tensors = renamed(tensors, names | ({"threshold": "threshold"} if activation == "jumprelu" else {}))
    tensors["encoder"] = tensors["encoder"].t()
    if activation == "jumprelu":
        tensors["threshold"] = tensors["threshold"].clamp(min=0)
    if activation == "gated":  # a feature's size is then a line in its gate's input
        tensors["gain"] = tensors["gain"].exp()
        tensors["offset"] = tensors["offset"] - tensors["encoder_bias"] * tensors["gain"]
    return tensors


def _fold_decoder_norms(tensors: dict[str, Tensor]) -> None:
    norms = tensors["decoder"].norm(dim=1)
    tensors["encoder"], tensors["encoder_bias"] = tensors["encoder"] * norms[:, None], tensors["encoder_bias"] * norms
    tensors["decoder"] = tensors["decoder"] / norms.masked_fill(norms == 0, 1)[:, None]


def _place(hook: Any, loading: dict[str, Any]) -> Place | Open:
    """A hook is one of TransformerLens, or the name of a module of transformers."""
    block = re.fullmatch(r"blocks\.(\d+)\.(.+)", str(hook))
    number, name = (int(block[1]), block[2]) if block else (0, "")
    changing = {"attn.hook_z": ("fold_value_biases", "refactor_factored_attn_matrices"), _MLP_INPUT: ("fold_ln",)}
    for setting in changing.get(name, ()):
        if loading.get(setting):
            raise HookscopeError(f"With the setting {setting}, {hook} holds other states than the plain model has.")
    if name in ("hook_resid_pre", "hook_in"):
        return Place(RESID, number)
    if name in _AFTER_BLOCK or name == _MLP_INPUT:
        return Place(str(_AFTER_BLOCK.get(name, "*.mlp:input")), number + 1)
    unknown = (
        f"hookscope does not know the place of hook_name = {hook!r:.60}" if hook else "These files have no hook_name"
    )
    return module_place(str(hook)) or Open(unknown)


def _output_site(hook: Any, found: Described, loading: dict[str, Any]) -> str:
    """Without a hook of its own, a transcoder is taken to predict its block's MLP. `read` checks that."""
    if hook is None:
        return str(MLP)
    output = _place(hook, loading)
    if isinstance(output, Open) or (isinstance(found.place, Place) and output.layer != found.place.layer):
        raise not_understood("hook_name_out", hook)
    return str(output.site)
