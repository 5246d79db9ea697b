"""Moved to metrics.py."""

from img2shards.display.metrics import wandb_log

__all__ = ["wandb_log"]
