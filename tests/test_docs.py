"""The manual's examples run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from models import save_checkpoint
from support import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(console|toml|python)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, inside, tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    x = np.random.default_rng(0).normal(size=(60, 3))
    pd.DataFrame(x).add_prefix("f").assign(label=x[:, 0] > 0).to_csv("mine.csv", index=False)
    if page.name == "porting.md":
        inside("mxnet", save_checkpoint, tmp_path)
        np.save("rows.npy", np.ones((5, 12)))
    for kind, text in blocks(page):
        if kind == "toml":
            Path(text.split()[1]).write_text(text)
        elif kind == "python":
            calls = "".join(f"{name}()\n" for name in re.findall(r"^def (test_\w+)", text, re.M))
            subprocess.run([sys.executable, "-c", text + calls], check=True)
        for command in re.findall(r"^\$ dropbench (.*)", text, re.M):
            done = cli(*shlex.split(command))
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
