"""`hbformer study`."""

from hbformer_components.commands.study.command import run_study

__all__ = ["run_study"]
