"""Generated pictures of one coloured shape, for load tests and for checking answers."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 20, 20), "green": (20, 160, 20), "blue": (20, 40, 220), "yellow": (245, 220, 10)}
QUESTION = "What color is the shape? Answer with one word."


def picture(seed: int, colour: str | None = None, side: int = 224) -> Image.Image:
    rng = random.Random(seed)
    image = Image.new("RGB", (side, side), (rng.randint(235, 255),) * 3)
    fill = tuple(value + rng.randint(-10, 10) for value in COLOURS[colour or rng.choice(list(COLOURS))])
    size = rng.randint(side // 2, side * 4 // 5)
    left, top = rng.randint(0, side - size), rng.randint(0, side - size)
    draw = ImageDraw.Draw(image)
    rng.choice([draw.ellipse, draw.rectangle])((left, top, left + size, top + size), fill=fill)
    return image


def image_part(image: Image.Image) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
