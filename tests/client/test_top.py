import pytest
from rich.console import Console

from pyrite.client.terminal.top import heat_map


@pytest.mark.parametrize(("layers", "experts"), [(1, 4), (24, 32), (61, 384), (93, 7)])
@pytest.mark.parametrize(("width", "height"), [(80, 9), (200, 50), (20, 2)])
def test_the_map_fits_the_window_and_shows_one_hot_expert(layers, experts, width, height):
    heat = [[-0.5] * experts for _ in range(layers)]
    heat[-1][-1] = 1.0
    text = heat_map(heat, width, height)
    lines = text.plain.split("\n")
    assert len(lines) <= height and max(map(len, lines)) <= width
    first, last = (text.get_style_at_offset(Console(), at) for at in (0, -1))
    assert first != last
