"""Tell what kind of reader a user has given."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hookscope.analysis.autoencoders.autoencoder import Autoencoder
from hookscope.analysis.directions import placed
from hookscope.analysis.probes import Probe
from hookscope.api.features import FeatureReader
from hookscope.api.opened import OpenModel
from hookscope.api.unit_readers import DirectionReader, FunctionReader, NeuronReader, ProbeReader, UnitReader
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.layers import Layers
from hookscope.core.sites import NEURONS, RESID, Site


def reader_of(opened: OpenModel, thing: Any, site: str | None = None, layer: Layers = None) -> UnitReader:
    """Make the reader of what a user has given. `site` and `layer` may not differ from those that it brings."""
    reader: UnitReader
    if isinstance(thing, Probe):
        reader = ProbeReader(opened, thing)
    elif isinstance(thing, Autoencoder):
        reader = FeatureReader(opened, thing)
    elif isinstance(thing, Mapping):
        return DirectionReader(opened, placed(thing, opened.outline.depth, site).at(layer))
    elif layer is not None and (isinstance(thing, Tensor) or _holds_floats(thing)):
        vectors = {number: thing for _, number in opened.sites([site or RESID], layer).keys}
        return DirectionReader(opened, placed(vectors, opened.outline.depth, site))
    elif callable(thing) and hasattr(thing, "encode"):
        raise HookscopeError(
            f"Calling this {type(thing).__name__} may give its reconstruction, and not its features. Give what "
            "load_autoencoder makes of its files, or its method `encode` with layer=."
        )
    elif callable(thing):
        return FunctionReader(opened, thing, Site(site or RESID), layer)
    elif isinstance(thing, Path) or (isinstance(thing, str) and not thing.strip()[:1].isdigit()):
        raise HookscopeError(
            f"{str(thing)!r:.80} is no reader. Open a file with load_probe, load_direction or load_autoencoder."
        )
    elif isinstance(thing, Iterable) and not isinstance(thing, Tensor) and not _holds_floats(thing):
        if site not in (None, NEURONS):
            raise HookscopeError(
                f"Names such as '3.42' are read at the site 'neurons', not {site!r}. A head gives a vector, so read "
                "it by a function, such as lambda heads: heads.norm(dim=-1)."
            )
        reader = NeuronReader(opened, [thing] if isinstance(thing, str) else thing)
    else:
        raise HookscopeError(
            "A reader is a probe, a direction, an autoencoder, a list of neurons' names or a function of states, not "
            f"{thing!r:.60}. A vector needs layer=, or becomes a hookscope.Direction({{layer: vector}})."
        )
    own = reader.keys[0][0]
    if (site is not None or layer is not None) and reader.keys != opened.sites(
        [site or own], [number for _, number in reader.keys] if layer is None else layer
    ).keys:
        places = listing(f"{name}.{number}" for name, number in reader.keys)
        raise HookscopeError(f"This reader brings its own place, {places}. Leave out site= and layer=.")
    return reader


def _holds_floats(thing: Any) -> bool:
    return isinstance(thing, np.ndarray) and thing.dtype.kind == "f"
