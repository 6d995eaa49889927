"""`ckptfs sync`: a local directory mirrored to a model in the store, or the other way, with no mount."""
