"""MXFP8 between ranks: tokens in the all-to-all, and weights in the FSDP all-gather."""
