"""The training command of a source checkout: python train.py optimizer=lbfgs trainer.devices=2."""

from pathlib import Path

from lightning_qn.cli.main import main

if __name__ == "__main__":
    main(str(Path(__file__).resolve().parent / "configs"))
