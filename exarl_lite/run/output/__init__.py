"""What a run writes and shows: its folder, logs, display and summary."""
