"""The colours that tell models, or series of models, apart."""

import colorsys

_COLOURS = ["#3b6ea5", "#d9822b", "#4f9d69", "#b5495b", "#7b61a8", "#8a7a5c"]
_GOLDEN_TURN = 0.381966


def colour_of(position: int) -> str:
    """The colour for this position. Past the list, hues are spread evenly."""
    if position < len(_COLOURS):
        return _COLOURS[position]
    channels = colorsys.hls_to_rgb(position * _GOLDEN_TURN % 1, 0.3 + position % 3 * 0.14, 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
