"""What all pages and CSV files share."""
