"""The files of one step, written by the API or by a framework, as the states of named objects."""
