"""TensorFlow's checkpoints and SavedModels, and the table dumps of the Sparse Operation Kit."""
