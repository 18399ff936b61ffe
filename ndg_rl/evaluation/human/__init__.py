"""Human evaluation: rating sheets, preference pairs, and the reward models that are fitted to them."""
