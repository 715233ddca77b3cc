"""From a prior over fields and some observations to samples of the posterior."""
