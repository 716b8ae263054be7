"""The built-in LightningModules and their data modules."""
