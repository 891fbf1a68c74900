"""Wheels and notebooks, as small as they can be."""

import json
import zipfile


def write_wheel(folder, name, version, *needs, code=""):
    folder.mkdir(exist_ok=True)
    module = name.replace("-", "_")
    info, path = f"{module}-{version}.dist-info", folder / f"{module}-{version}-py3-none-any.whl"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in needs)]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{module}.py", f"VERSION = {str(version)!r}\n{code}")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields, ""]))
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_notebook(path, *cells, **metadata):
    """As Colab saves one: with no ids. A cell is its text, or the fields that differ."""
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    listed = [{"cell_type": "markdown", "metadata": {}, "source": ["!pip install prose"]}]
    for cell in cells:
        fields = cell if isinstance(cell, dict) else {"source": cell.splitlines(keepends=True)}
        listed.append(code | fields)
    notebook = {"nbformat": 4, "nbformat_minor": 0, "metadata": metadata, "cells": listed}
    path.write_text(json.dumps(notebook, indent=1))
    return path
