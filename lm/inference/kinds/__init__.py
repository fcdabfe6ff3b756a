"""What `lm.load` gives for a model that is not a language model."""
