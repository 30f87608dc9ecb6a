"""safetensors: reading, writing, and the checksums that we add."""
