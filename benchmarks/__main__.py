"""Run the benchmarks, each in its own process.

Run: python -m benchmarks [--device cuda] [names]
"""

import subprocess
import sys

from benchmarks.arguments import make_device_parser

ANY_DEVICE = ["linear", "smooth", "compiling", "overhead", "loss_terms", "iteration", "command"]
CPU_ONLY = [
    "scaling",
    "sharding",
    "large_file",
    "loading",
    "evaluations",
    "convergence",
    "choosing",
    "mini_batch",
    "checkpointing",
    "shared_directory",
]


def main() -> None:
    parser = make_device_parser(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ANY_DEVICE + CPU_ONLY)}")
    options = parser.parse_args()
    default_names = ANY_DEVICE + CPU_ONLY if options.device == "cpu" else ANY_DEVICE
    exit_codes = []
    for name in options.names or default_names:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if name in ANY_DEVICE:
            command += ["--device", options.device]
        exit_codes.append(subprocess.call(command))
    sys.exit(1 if any(exit_codes) else 0)


if __name__ == "__main__":
    main()
