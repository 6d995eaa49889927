"""The Python API. A framework is imported only when one of its objects is met."""
