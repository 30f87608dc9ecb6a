"""What JAX programs save: Orbax's folders, and Flax's msgpack files."""
