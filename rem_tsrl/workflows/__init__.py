"""The public functions that combine the other packages: train, evaluate and sweep."""
