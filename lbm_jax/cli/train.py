"""Train a policy on a mixture, on one host or many. The same command resumes an interrupted run."""

import argparse

from lbm_jax.cli import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    running.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.runtime.cpu import keep_freed_memory
    from lbm_jax.training.config import load_config, recipe_name

    config = load_config(arguments.config, arguments.overrides)  # Before the slow imports, to refuse a typo at once.
    keep_freed_memory(config.model.image.size)
    with running.joined(arguments):
        running.start_run(arguments, config, recipe=recipe_name(arguments.config))
