"""From tensors to a checkpoint that replaces the old one in a single step."""
