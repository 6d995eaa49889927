"""An object's state as JSON values and tensors, and how it is read and put back, for any framework."""
