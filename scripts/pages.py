"""Build README.md from the index notebook, or the whole site into _docs/."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]


def readme() -> str:
    """The index notebook's text, with its links made relative to the repository."""
    cells = nbformat.read(ROOT / "nbs" / "index.ipynb", 4).cells
    text = "\n\n".join(cell.source for cell in cells)
    text = re.sub(
        r"\]\((?!http|#)(.+?)\)", lambda link: f"]({os.path.normpath('nbs/' + link[1])})", text
    )
    return f"<!-- Generated from nbs/index.ipynb by `make export`. -->\n{text}\n"


def tidy(page: Path, at_root: bool) -> None:
    """Drop nbdev's links to a repository, and its signatures where the whole source follows."""
    text = re.sub(r"\[source\]\(/blob/.*?\}", "", page.read_text(encoding="utf-8"))
    notebook = nbformat.reads(text.replace("](../", "](") if at_root else text, 4)
    if "code-summary" in text:
        notebook.cells = [cell for cell in notebook.cells if not cell.get("has_sd")]
    for cell in notebook.cells:
        cell.source = re.sub(r"#\| code-(fold|summary):.*\n", "", cell.source)
    nbformat.write(notebook, page)


def build_site() -> None:
    """nbdev's pages, with the manual beside them."""
    if not shutil.which("quarto"):  # or nbdev would try to install it with sudo
        sys.exit("make docs needs Quarto: https://quarto.org, or the conda-forge package quarto")
    staged, site = ROOT / "_proc", ROOT / "_docs"
    subprocess.run(
        [Path(sys.executable).with_name("nbdev-proc-nbs"), "--force"], check=True, cwd=ROOT
    )
    for folder in ("docs", "papers"):
        shutil.copytree(ROOT / folder, staged / folder)
    for page in staged.glob("*/*.md"):  # on the site, nbs/ is the root
        text = page.read_text(encoding="utf-8")
        page.write_text(text.replace("](../nbs/", "](../"), encoding="utf-8")
    for page in staged.rglob("*.ipynb"):
        tidy(page, at_root=page.parent == staged)
    subprocess.run(["quarto", "render", "--no-execute", "--quiet"], check=True, cwd=staged)
    shutil.rmtree(site, ignore_errors=True)
    (staged / site.name).rename(site)
    print(f"Wrote {site.name}/index.html")


if __name__ == "__main__":
    if sys.argv[1:] == ["site"]:
        build_site()
    else:
        (ROOT / "README.md").write_text(readme(), encoding="utf-8")
