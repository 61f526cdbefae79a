"""Priors: what each term gets, their density, and draws from them."""
