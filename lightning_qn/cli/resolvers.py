"""The OmegaConf resolvers that configs/config.yaml uses."""

import hashlib
import json
import os
import re
import sys
from datetime import datetime

from omegaconf import OmegaConf

from lightning_qn.cli.direction import infer_direction


def register_resolvers() -> None:
    """Register `${run_name:}` and `${direction_of:<metric>}`."""
    OmegaConf.register_new_resolver("run_name", _make_run_name, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("direction_of", infer_direction, replace=True)


def _make_run_name() -> str:
    """Return the name of a run's directory. Under SLURM or torchrun, a restart gets the same."""
    if job_id := os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID"):
        digest = hashlib.sha256(json.dumps(sys.argv[1:]).encode()).hexdigest()[:8]
        return f"job-{re.sub(r'[^A-Za-z0-9]+', '-', job_id)}-{digest}"
    # Microseconds keep runs that start in the same second from overwriting each other.
    return datetime.now().strftime("%Y-%m-%d/%H-%M-%S-%f")
