"""TensorFlow checkpoints: their formats, and finding, reading, writing and reworking them."""
