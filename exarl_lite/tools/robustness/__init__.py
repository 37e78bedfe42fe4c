"""The `robustness` command: how a policy and its baseline cope when the plant differs."""
