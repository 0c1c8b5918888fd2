import base64
import subprocess
from contextlib import contextmanager

from aiohttp import web

from orchestrator.traffic.pictures import COLOURS, QUESTION, image_part, picture
from tests.support.client import ask
from tests.support.fake_server import serving

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_assets(python, *arguments):
    subprocess.run([python, "-m", "tests.support.vision_assets", *map(str, arguments)], check=True)


def colour_of(index):
    return list(COLOURS)[index % len(COLOURS)]


def unseen_picture(index):
    return image_part(picture(10_000 + index, colour_of(index)))


def ask_about(url, parts, max_tokens=3, **options):
    return ask(url, [*parts, {"type": "text", "text": QUESTION}], max_tokens, **options)


class ImageHost:
    """One picture under every path. With several, each fetch gets the next; with none, a 404."""

    def __init__(self):
        self.url, self.parts, self.fetches = None, [], 0

    def show(self, *parts):
        self.parts, self.fetches = parts, 0

    def part(self, name="shape.png"):
        return {"type": "image_url", "image_url": {"url": f"{self.url}/{name}"}}

    async def answer(self, request):
        if not self.parts:
            raise web.HTTPNotFound
        data = self.parts[self.fetches % len(self.parts)]["image_url"]["url"].partition(",")[2]
        self.fetches += "Range" not in request.headers  # the router reads an image's size from its first bytes
        return web.Response(body=base64.b64decode(data), content_type="image/png")


@contextmanager
def image_host():
    host = ImageHost()
    with serving(host.answer) as host.url:
        yield host
