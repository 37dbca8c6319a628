"""Remake the figures of the guides, by running each guide's own Python blocks.

    flowpop fetch gwtc3-compact --out work/gwtc3
    flowpop simulate --out work/sim
    python docs/tools/figures.py work docs/guides/*.md docs/migrating.md

What the guides print is shown too, so that the numbers in their text can be brought up to date.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from PIL import Image

# A figure of lines and bands loses nothing visible in so few colours, and is a third of the size.
COLOURS = 64


def remake(page: Path, data: Path) -> None:
    """Run `page` beside the folders in `data`, and keep each image that it both saves and shows."""
    text, names = page.read_text(), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for folder in data.iterdir():
            Path(folder.name).symlink_to(folder)
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(block, str(page), "exec"), names)
        for shown in map(Path, re.findall(r"!\[[^]]*\]\(([^)]*)\)", text)):
            with Image.open(shown.name) as image:
                image.convert("RGB").quantize(COLOURS).save(page.parent / shown, optimize=True)


if __name__ == "__main__":
    data, *pages = (Path(argument).resolve() for argument in sys.argv[1:])
    for page in pages:
        remake(page, data)
