"""The ops. `gpu` holds them all: each runs on the device of its tensors."""
