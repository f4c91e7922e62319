"""Packaging. Every value comes from settings.ini."""

from configparser import ConfigParser

from setuptools import find_packages, setup

config = ConfigParser(default_section="unused")
config.read("settings.ini", encoding="utf-8")
settings = config["DEFAULT"]

setup(
    version=settings["version"],
    description=settings["description"],
    license=settings["license"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={name: packages.split() for name, packages in config["extras"].items()},
    entry_points={"console_scripts": [settings["console_script"]]},
    packages=find_packages(include=["benchmark_lib*"]),
    package_data={"benchmark_lib": ["py.typed", "__init__.pyi"]},
)
