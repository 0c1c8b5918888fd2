import subprocess

from orchestrator.traffic.pictures import COLOURS, QUESTION, image_part, picture
from tests.support.client import ask

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_assets(python, *arguments):
    subprocess.run([python, "-m", "tests.support.vision_assets", *map(str, arguments)], check=True)


def colour_of(index):
    return list(COLOURS)[index % len(COLOURS)]


def unseen_picture(index):
    return image_part(picture(10_000 + index, colour_of(index)))


def ask_about(url, parts, max_tokens=3, **options):
    return ask(url, [*parts, {"type": "text", "text": QUESTION}], max_tokens, **options)
