"""An object to a message and back. The bytes of its tensors stay in the pools."""
