"""Records datasets by running a policy in an environment."""
