"""`python -m hbformer_components` is the `hbformer` command."""

from hbformer_components.cli import run

run()
