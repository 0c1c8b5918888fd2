"""What users read: result files and terminal tables."""
