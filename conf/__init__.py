"""Hydra configs. They are a package so that an installed wheel finds them."""
