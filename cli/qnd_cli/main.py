"""The `qnd` command, which is also `kubectl qnd`.

Command modules import what is slow inside their functions, so that `--help` is quick.
"""

import click

from qnd_cli.commands import run


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tfqnd")
def main() -> None:
    """Train TensorFlow models on Kubernetes, or as processes on this machine."""


main.add_command(run.run)
