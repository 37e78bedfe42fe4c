"""What the leader decides: who steps, what is evaluated, which policy is kept, and when to stop."""
