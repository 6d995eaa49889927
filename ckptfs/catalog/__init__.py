"""The files of runs/ seen as models, steps and layers, and the choice of the latest step. It changes nothing."""
