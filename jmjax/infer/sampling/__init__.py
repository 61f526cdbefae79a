"""Drawing from the posterior: NUTS, and importance sampling around the mode."""
