"""The notebooks, the exported package and the built distributions agree."""

import ast
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import resolve_name
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from conftest import REPOSITORY

from clipartt_nb.report.options import Options
from clipartt_nb.sweep.notebooks import NOTEBOOKS

# A module imports only from earlier layers, or from an earlier notebook of its own folder.
LAYERS = [
    *["files", "download", "hashing", "settings", "threads"],
    *["clip", "data", "engine", "methods", "theory", "runs", "report", "speed"],
    *["classifier", "folder", "sweep", "inventory", "commands", "cli"],
]


def sources(root):
    package = root / "clipartt_nb"
    return {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_the_package_is_exactly_what_the_notebooks_export(tmp_path):
    shutil.copytree(REPOSITORY / "nbs", "nbs")
    shutil.copy(REPOSITORY / "pyproject.toml", ".")
    run(Path(sysconfig.get_path("scripts"), "nbdev-export"))
    assert sources(tmp_path) == sources(REPOSITORY), "run `make export`"


def test_the_readme_is_the_index_notebook():
    pages = runpy.run_path(str(REPOSITORY / "scripts" / "pages.py"))
    assert pages["readme"]() == (REPOSITORY / "README.md").read_text(), "run `make export`"


def pages():
    """Each page's path and prose."""
    for path in [*REPOSITORY.glob("[dp]*/*.md"), REPOSITORY / "README.md"]:
        yield path, path.read_text()
    for path in REPOSITORY.glob("nbs/**/[!.]*.ipynb"):
        cells = nbformat.read(path, 4).cells
        yield path, "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def test_links_lead_somewhere():
    links = [
        path.parent / target
        for path, text in pages()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text)
    ]
    assert len(links) > 100 and not [link for link in links if not link.exists()]


def test_the_map_of_equations_names_real_functions():
    names = re.findall(
        r"`((?:clip|methods|theory)\.[\w.]+)`", (REPOSITORY / "papers/README.md").read_text()
    )
    assert len(names) > 15 and all(
        callable(pkgutil.resolve_name(f"clipartt_nb.{name}")) for name in names
    )


def test_chapters_have_clean_stored_outputs():
    index = nbformat.read(REPOSITORY / "nbs" / "index.ipynb", 4).cells
    chapters = re.findall(r"\]\((\w+/\w+\.ipynb)\)", "".join(cell.source for cell in index))
    assert len(chapters) == 13
    for chapter in chapters:
        assert chapter in (REPOSITORY / "nbs" / "_quarto.yml").read_text()
        cells = nbformat.read(REPOSITORY / "nbs" / chapter, 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        assert outputs or "caches" in chapter, f"{chapter} has no stored outputs"
        assert all(output.output_type in ("execute_result", "display_data") for output in outputs)


def position(module):
    layer, _, name = module.removeprefix("clipartt_nb.").partition(".")
    notebooks = (REPOSITORY / "nbs" / layer).glob(f"??_{name}.ipynb")
    return LAYERS.index(layer), next(notebooks).name if name else ""


def test_imports_run_one_way():
    checked = 0
    for path, source in sources(REPOSITORY).items():
        if path.stem.startswith("_"):
            continue
        module = ".".join(["clipartt_nb", *path.with_suffix("").parts])
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module:
                imported = resolve_name("." * node.level + node.module, module.rpartition(".")[0])
                if imported.startswith("clipartt_nb."):
                    assert position(imported) < position(module), f"{module} imports {imported}"
                    checked += 1
    assert checked > 50


@pytest.mark.parametrize("name", NOTEBOOKS.values())
def test_table_notebooks_declare_the_default_options(name):
    path = REPOSITORY / "nbs" / "tables" / f"{name}.ipynb"
    cells = nbformat.read(path, 4).cells
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
    declared = papermill.inspect_notebook(str(path))
    defaults = {key: ast.literal_eval(value["default"]) for key, value in declared.items()}
    assert Options(**defaults).model_dump() == Options().model_dump()
    assert name == "demo" or set(declared) == set(Options.model_fields)


@pytest.fixture
def clone(tmp_path):
    """A git repository of the working tree's files."""
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY)
    for name in filter(None, listed.split("\0")):
        if (REPOSITORY / name).exists():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, tmp_path / "clone" / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        run("git", *command, cwd=tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(form, clone, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CLIPARTT_CACHE", str(tmp_path.parent / "demo")
    )  # the second copy reuses records
    requirement = f"git+{clone.as_uri()}"
    if form == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", clone)  # by way of the sdist
        (requirement,) = Path("dist").glob("*.whl")
    venv.create("env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(clone)

    # Borrow the dependencies. A .pth line does not activate the editable install beside them.
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    Path("env/share").symlink_to(Path(sys.prefix, "share"))  # nbconvert's templates
    location = run(python, "-c", "import clipartt_nb; print(clipartt_nb.__file__)")
    assert location.startswith(os.fspath(tmp_path))

    assert "Gaussian noise" in run(python.with_name("clipartt"), "demo")
    accuracy = pd.read_csv("reports/demo.csv", index_col="method")["accuracy"]
    assert accuracy["CLIPArTT"] > accuracy["CLIP"] + 5
    assert Path("reports/demo.html").read_text().count("data:image/png;base64") >= 2
