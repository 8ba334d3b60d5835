"""A threshold is the root of a criterion: the λ at which it just meets its tolerance."""
