"""Private: plain-PyTorch definitions of the ops. They are the fallback and the tuner's yardstick."""
