"""Runs the examples of each page, in order, in a folder of their own.

- A `python` block whose first line is `# name.py` is saved as that file, or added to it.
- Any other `python` block is run. Such blocks share one interpreter, as far as the next `sh` one.
- An `sh` block is run by bash, and must succeed.
- A block after `<!-- not run: the reason -->` is only checked for syntax.

`/srv/site` stands for the folder, and `/srv/venv` for this environment.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.site import BIN

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)
NEW_DJANGO_PROJECT = "django-admin startproject mysite . && django-admin startapp members"
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]


def run(command, folder):
    environment = {"PATH": f"{BIN}{os.pathsep}{os.defpath}", "HOME": str(folder)}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, input=""
    )
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page, tmp_path):
    script = []
    if page.name == "django.md":
        run(["bash", "-euc", NEW_DJANGO_PROJECT], tmp_path)

    def run_script():
        if script:
            run([sys.executable, "-c", "\n".join(script)], tmp_path)
            script.clear()

    for skipped, language, written in BLOCK.findall(page.read_text()):
        code = written.replace("/srv/site", str(tmp_path)).replace("/srv/venv", str(BIN.parent))
        if skipped and language == "python":
            compile(code, page.name, "exec")
        elif language == "sh":
            run_script()
            run(["bash", "-nc" if skipped else "-euc", code], tmp_path)
        elif named := re.match(r"# ([\w/]+\.py)\b", code):
            (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
            with open(tmp_path / named[1], "a") as file:
                file.write(code + "\n")
        else:
            script.append(code)
    run_script()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", prose)):
        if "://" in path:
            continue
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
