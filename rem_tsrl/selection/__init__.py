"""Policy selection: the candidates of `auto`, and the search among them."""
