"""What is sent: compressors, and the reduction that gives them error feedback."""
