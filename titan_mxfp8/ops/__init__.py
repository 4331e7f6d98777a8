"""The differentiable public functions, written once above the backends."""
