"""The entry point of the training command.

Lightning is imported only after the config has composed, so that a typo fails without delay.
"""

import os
import sys
import uuid

from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig

from lightning_qn.cli.arguments import normalize_arguments
from lightning_qn.cli.errors import describe_composition_error
from lightning_qn.cli.hydra_internals import run_hydra_main
from lightning_qn.cli.job import run_in_process
from lightning_qn.cli.resolvers import register_resolvers
from lightning_qn.cli.sweep import report_sweep, run_sweep_job


def main(config_path: str = "pkg://lightning_qn.configs") -> None:
    """Run the single job or the sweep that `sys.argv` describes.

    Args:
        config_path: The primary config directory, as an absolute path or a `pkg://` URL.
    """
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise errors instead of printing them.
    sys.argv[1:] = normalize_arguments(sys.argv[1:])
    register_resolvers()
    sweep_id = uuid.uuid4().hex

    def run_job(config: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return run_sweep_job(config, sweep_id)
        return run_in_process(config)

    try:
        run_hydra_main(run_job, config_path)
    except (ConfigCompositionException, OverrideParseException) as error:
        sys.exit(f"Error: {describe_composition_error(error, config_path, sys.argv[1:])}")
    finally:
        failed_job_count = report_sweep(sweep_id)  # An interrupted sweep is reported too.
    if failed_job_count:
        sys.exit(1)
