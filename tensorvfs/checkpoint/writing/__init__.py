"""From tensors to a V2 checkpoint that replaces the old one in a single step."""
