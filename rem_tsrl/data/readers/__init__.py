"""One reader for each format. Readers resolve episode boundaries and reward alignment."""
