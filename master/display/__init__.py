"""What users see: HTML for notebooks, timelines and progress bars."""
