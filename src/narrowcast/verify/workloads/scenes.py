"""Drawn stand-ins for photographs: things that a detector knows, and print, on a rough ground."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from narrowcast.storage.tensor import Array

CANVAS = 400  # things are placed on a square of this size, whatever the picture's
LINES = (
    "Open daily from 9:30 to 18:00",
    "The quick brown fox jumps",
    "TOTAL 42.75 EUR",
    "Platform 6, northbound",
)


@lru_cache(maxsize=3)  # a video asks for it at every step
def scene(number: int, height: int, width: int, line: bool = False) -> Array:
    """Pixels as (height, width, 3), of a scene or of one line of print."""
    random = np.random.default_rng(number)
    if line:
        picture = Image.new("RGB", (48 * min(max(width // height, 7), 20), 48), (235, 232, 225))
        words = ". ".join(LINES[number % 3 :])
        ImageDraw.Draw(picture).text((6, 24), words, "#181818", anchor="lm", font_size=34)
    else:
        picture = _ground(random, number)
        (_street, _table, _notice)[number % 3](ImageDraw.Draw(picture))
    picture = picture.filter(ImageFilter.GaussianBlur(0.6)).resize((width, height))
    # Uneven light and a sensor's grain. The brightest and darkest parts clip, as in a photograph.
    light = 1.05 + 0.08 * _clouds(random, (3, 6), width, height).mean(-1, keepdims=True)
    grain = 2 * random.standard_normal((height, width, 3), np.float32)
    pixels = (np.asarray(picture, np.float32) - 6) * light + grain
    return np.asarray(pixels.clip(0, 255), np.uint8)


def _clouds(random: np.random.Generator, cells: tuple[int, ...], width: int, height: int) -> Array:
    """Smooth noise at several scales, mostly the same in the three colours."""
    total = np.zeros((height, width, 3), np.float32)
    for count in cells:
        coarse = random.normal(128, 30, (count, count, 1)) + random.normal(0, 9, (count, count, 3))
        layer = Image.fromarray(coarse.clip(0, 255).astype(np.uint8))
        total += (np.asarray(layer.resize((width, height)), np.float32) - 128) / 30
    return total / np.float32(np.sqrt(len(cells)))


def _ground(random: np.random.Generator, number: int) -> Image.Image:
    above, below = (
        ((150, 185, 230), (75, 105, 50)),
        ((205, 195, 175), (130, 85, 50)),
        ((120, 70, 55), (90, 90, 95)),
    )[number % 3]
    low = np.arange(CANVAS)[:, None, None] > 0.6 * CANVAS
    rough = _clouds(random, (4, 10, 30, 80, 200), CANVAS, CANVAS) * np.where(low, 24, 9)
    return Image.fromarray((np.where(low, below, above) + rough).clip(0, 255).astype(np.uint8))


def _street(draw: ImageDraw.ImageDraw) -> None:
    draw.polygon([(150, 400), (215, 240), (235, 240), (400, 380), (400, 400)], "#55555a")
    draw.rectangle((104, 150, 113, 390), "#8c8c90", "#444444")
    for radius, colour in ((88, "#f4f4f0"), (81, "#c01820")):
        draw.regular_polygon((108, 115, radius), 8, fill=colour)
    draw.text((108, 115), "STOP", "#ffffff", anchor="mm", font_size=52, stroke_width=1)
    draw.rectangle((316, 150, 324, 300), "#303030")
    draw.rounded_rectangle((296, 30, 344, 160), 8, "#141414", "#b89a20", 3)
    for y, colour in ((55, "#ff3020"), (95, "#5a4410"), (135, "#0c4028")):
        _ball(draw, 320, y, 15, colour)
    draw.rectangle((130, 315, 390, 365), "#f0f0ea", "#202020", 2)
    draw.text((260, 340), LINES[3], "#101010", anchor="mm", font_size=22)


def _table(draw: ImageDraw.ImageDraw) -> None:
    draw.ellipse((35, 25, 205, 195), "#f6f4ee", "#201810", 9)
    for hour in range(1, 13):
        angle = hour * np.pi / 6
        at = 120 + 62 * np.sin(angle), 110 - 62 * np.cos(angle)
        draw.text(at, str(hour), "#101010", anchor="mm", font_size=19)
    draw.line([(88, 88), (120, 110), (166, 80)], "#101010", 5)
    for x, y, colour in ((85, 300, "#f08c14"), (170, 325, "#f49418"), (300, 310, "#b81c1c")):
        draw.ellipse((x - 30, y + 22, x + 52, y + 48), "#3c2818")
        _ball(draw, x, y, 42, colour)
    draw.line([(300, 276), (305, 256)], "#302010", 4)
    draw.rectangle((222, 60, 392, 170), "#fafafa")
    for row, line in enumerate(("Open daily", "9:30 to 18:00", "TOTAL 42.75")):
        draw.text((307, 82 + 33 * row), line, "#181818", anchor="mm", font_size=23)


def _notice(draw: ImageDraw.ImageDraw) -> None:
    draw.rectangle((30, 25, 375, 290), "#fbfaf6")
    for row, line in enumerate(LINES + LINES[:2]):
        draw.text((42, 52 + 42 * row), line, "#101018", anchor="lm", font_size=23 - row % 3 * 2)
    draw.rectangle((0, 350, 150, 400), "#000000")
    _ball(draw, 290, 345, 38, "#d4e040")


def _ball(draw: ImageDraw.ImageDraw, x: int, y: int, radius: int, colour: str) -> None:
    """Lit from the upper left."""
    base = np.array(list(bytes.fromhex(colour[1:])))
    for step in np.linspace(0, 0.95, 24):
        size, shift = radius * (1 - step), radius * step * 0.4
        shade = (base * (0.65 + 0.5 * np.sqrt(step)) + 150 * step**8).clip(0, 255)
        box = (x - shift - size, y - shift - size, x - shift + size, y - shift + size)
        draw.ellipse(box, tuple(map(int, shade)))
