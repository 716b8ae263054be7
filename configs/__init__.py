"""The Hydra configs, installed as `lightning_qn.configs`."""
