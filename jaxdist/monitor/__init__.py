"""What a run measured, and what that says about it. It knows nothing of the loop."""
