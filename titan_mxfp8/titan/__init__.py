"""The TorchTitan side: the converter, the launcher, and what a run needs around them."""
