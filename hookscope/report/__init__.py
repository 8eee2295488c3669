"""Tables in, one HTML file out."""
