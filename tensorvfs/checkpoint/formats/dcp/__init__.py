"""The folders of ``torch.distributed.checkpoint``."""
