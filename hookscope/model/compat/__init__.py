"""Every use of a private or changing API of another library, a file for each. After an upgrade, look here."""
