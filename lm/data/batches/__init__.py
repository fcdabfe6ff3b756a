"""From tokens to the arrays that a task or a model is given."""
