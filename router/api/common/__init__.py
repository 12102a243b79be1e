"""What several APIs take or give in the same form, so that none imports another."""
