"""Build the package from settings.ini, and ship the papermill notebooks inside it."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

settings = ConfigParser(interpolation=None)
settings.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))
requirements = {group: text.split() for group, text in settings["requirements"].items()}
scripts = [f"{name} = {target}" for name, target in settings["console_scripts"].items()]

setup(
    **settings["package"],
    install_requires=requirements.pop("install"),
    extras_require=requirements,
    entry_points={"console_scripts": scripts, "nbdev": ["clipartt_nb = clipartt_nb._modidx:d"]},
    packages=[*find_packages(include=["clipartt_nb*"]), "clipartt_nb.tables"],
    package_dir={"clipartt_nb.tables": "nbs/tables"},
    package_data={"clipartt_nb": ["py.typed"], "clipartt_nb.tables": ["*.ipynb", "*.csv"]},
)
